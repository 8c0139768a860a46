// Tiled attention with an online softmax. Generated code supplies the mods and calls
// `attention::forward` or `attention::backward`.
//
// Keys lie along the lanes. From large to small, the work is cut into
//   a tile    queries that share key heads and a row of the block mask: one task
//   a chunk   keys that are packed once for the whole tile
//   a strip   as many rows as one register tile has
//   a panel   as many keys as one register tile has
// Nothing is computed for a strip and a panel in which the mask hides every score.
//
// A mod comes in two stages: the first does what the inner loop does not change, and returns the
// second. A panel's first key is `j`, and its first `n` lanes exist.
//   mask   (b, j, n, error)        -> (h, i)                      -> which lanes are kept
//   score  (b, h, i, error)        -> (s, j, n, visible)          -> the modified scores
//   factor (b, h, i, error)        -> (j, n)                      -> what multiplies the weights
//   joint  (b, h, i, sums, error)  -> (s, j, n, visible, softmax) -> the gradient of s
// `softmax` maps the modified scores to their gradient; `sums` takes the gradients of captures.
#pragma once

#include "attention_backward.h"
#include "attention_forward.h"
