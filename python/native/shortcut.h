/* The usual eager calls on PyTorch tensors, taken from their public arguments to the library with
 * no Python in between, which would cost as much as a launch.
 *
 * A shortcut decides nothing and reports nothing. Whatever is unusual or wrong it declines, before
 * anything is written, and the operator's Python function then takes the call. */
#ifndef RAFTER_PYTHON_SHORTCUT_H
#define RAFTER_PYTHON_SHORTCUT_H

#include <Python.h>

/* The parameters that shortcuts know, under their Python names. A call with another is declined. */
/* clang-format off */
#define RF_PARAMETERS(X)                                                                           \
  X(out) X(out_dtype) X(backend) X(x) X(w) X(bias) X(scale) X(group_ends) X(q) X(k) X(v) X(causal) \
  X(window) X(softcap) X(sinks) X(cu_seqlens_q) X(cu_seqlens_k) X(max_seqlen_q) X(max_seqlen_k)    \
  X(kv_lens) X(page_table) X(q_descale) X(k_descale) X(v_descale) X(return_lse) X(top_left)        \
  X(splits) X(logits) X(top_k) X(score) X(renormalize) X(selection_bias) X(groups) X(top_groups)   \
  X(routed_scale) X(expert_scales) X(gate_up) X(down) X(ids) X(weights) X(activation)              \
  X(gate_up_bias) X(down_bias) X(interleaved) X(weight_on_input) X(shared_gate_up) X(shared_down)  \
  X(shared_gate_up_bias) X(shared_down_bias) X(shared_gate) X(router) X(router_bias)               \
  X(router_input) X(return_routing) X(format) X(global_scale) X(granularity) X(scale_layout) \
  X(self) X(dtype)
/* clang-format on */

/* Borrowed, with the defaults filled in. Those that the operator does not have are None. */
typedef struct rf_arguments {
#define RF_FIELD(name) PyObject *name;
  RF_PARAMETERS(RF_FIELD)
#undef RF_FIELD
} rf_arguments;

/* The objects that one call has made, which are released when it ends. */
typedef struct rf_made {
  PyObject *objects[32];
  int count;
} rf_made;

/* Gives the result, borrowed from `given` or `made`. NULL declines, with or without an exception.
 */
typedef PyObject *rf_shortcut(const rf_arguments *given, rf_made *made);

rf_shortcut rf_linear_shortcut, rf_attention_shortcut;
rf_shortcut rf_quantize_shortcut, rf_dequantize_shortcut;
rf_shortcut rf_route_shortcut, rf_experts_shortcut, rf_moe_shortcut;

#endif
