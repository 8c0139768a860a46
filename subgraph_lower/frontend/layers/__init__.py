"""Compiles a deep model's equal layers once.

`borders` cuts Dynamo's graph into pieces, and `sharing` compiles each different piece as a graph of
its own. Unlike the trips of a loop, layers have weights of their own, so they stay separate calls.
"""
