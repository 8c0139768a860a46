"""What AOTAutograd has found out about the graph that it is compiling."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..compat import speed
from ..compat.tracing import TracingContext

# The fields of the metadata, and of its entries for inputs and outputs. Any of these first ones
# gives the wrappers work, unless it is empty.
_DUTIES = """
    act_input_indices act_input_paths aliased_out_indices disable_saved_tensors_hooks
    indices_of_inputs_that_requires_grad_with_mutations_in_bw is_rng_op_functionalized
    mutated_inp_runtime_indices mutates_metadata mutates_storage_metadata
    mutation_inductor_storage_resize mutation_is_shallow_copy_data num_backward_tokens
    num_graphsafe_rng_states num_intermediate_bases num_mutated_inp_runtime_indices
    num_opaque_objects_saved_for_bw num_outputs_aliased num_outputs_aliased_to_inputs
    num_outputs_aliased_to_intermediates num_outputs_rng_offset num_tensors_saved_with_no_vc_check
    tokens
"""
# Direct calls check or carry out what these say.
_HONOURED = """
    deterministic dynamic_dims dynamic_outputs grad_enabled_mutation input_info
    mutated_graph_handled_indices_seen_by_autograd num_symints_saved_for_bw output_info
    requires_grad requires_grad_for_backward subclass_fw_graph_out_meta subclass_inp_meta
    subclass_tangent_meta unsafe_view_out_indices
"""
# These follow from the others, or serve compilers and messages.
_DESCRIPTIVE = """
    base_idx bw_donated_idxs compile_id_str dynamic_saved_tensors_idxs graphsafe_rng_device
    graphsafe_rng_state_index is_leaf is_train keep_input_mutations mutated_graph_handled_indices
    mutated_inp_stream_indices mutates_data mutation_type mutations_hidden_from_autograd
    mutations_under_no_grad_or_inference_mode num_forward num_forward_returns
    num_mutated_graph_handled_indices num_mutated_graph_handled_indices_seen_by_autograd num_outputs
    num_outputs_non_aliased num_unsafe_view_outputs output_type output_types raw_type
    saved_tensor_is_graph_input static_input_indices tangent_source_stack_traces
    traced_tangent_metas traced_tangents traced_tangents_descs view_meta_sequence
"""
# The record around the metadata. It is not always made, so direct calls see its wrappers, its
# subclasses and its detached inputs in the arguments and in the first call's autograd node.
_RECORD = """
    aot_backward_graph_str aot_forward_graph_str aot_joint_graph_str backward_time_taken_ns
    compiled_bw compiled_fw dispatch_wrappers forward_time_taken_ns guards_expr
    indices_of_inps_to_detach maybe_subclass_meta min_cut_info_str num_fw_outs_saved_for_bw
    runtime_metadata sanitized_aot_config serialized_bw_module
"""
_MUST_BE_EMPTY, _MAY_BE_ANY = set(_DUTIES.split()), set((_HONOURED + _DESCRIPTIVE).split())


def metadata() -> Any:
    """Its record of the inputs and outputs, or None once it has finished with the graph."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def unusual_fields(facts: Any) -> set[str]:
    """Those that give the wrappers work which a direct call would skip, and all unknown ones."""
    if not dataclasses.is_dataclass(speed.WrapperRecord):
        return {"record"}
    found = {each.name for each in dataclasses.fields(speed.WrapperRecord)} - set(_RECORD.split())
    for part in (facts, *facts.input_info, *facts.output_info):
        for name, value in vars(part).items():
            if name not in _MAY_BE_ANY and (name not in _MUST_BE_EMPTY or value):
                found.add(name)
    return found
