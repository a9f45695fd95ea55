#include "functions.h"
#include "moe.h"

/* Reads the tensor called `name` out of a dict, which need not have it. */
static bool read_named(rf_call *call, PyObject *tensors, const char *name, rafter_tensor *tensor) {
  PyObject *object = PyDict_GetItemString(tensors, name);
  return !object || rf_read_tensor(call, name, object, tensor);
}

static bool read_named_tokens(rf_call *call, PyObject *tensors, const char *name,
                              rafter_tensor *tensor) {
  PyObject *object = PyDict_GetItemString(tensors, name);
  return !object || rf_read_tokens(call, name, object, rf_read_input, tensor);
}

typedef struct expert_gradients {
  rafter_expert_gradients routed, shared;
} expert_gradients;

static bool read_expert_gradients(rf_call *call, PyObject *tensors, expert_gradients *d) {
  d->routed = d->shared = (rafter_expert_gradients){RAFTER_ARGS(rafter_expert_gradients)};
  return read_named(call, tensors, "d_gate_up", &d->routed.gate_up) &&
         read_named(call, tensors, "d_down", &d->routed.down) &&
         read_named(call, tensors, "d_gate_up_bias", &d->routed.gate_up_bias) &&
         read_named(call, tensors, "d_down_bias", &d->routed.down_bias) &&
         read_named(call, tensors, "d_shared_gate_up", &d->shared.gate_up) &&
         read_named(call, tensors, "d_shared_down", &d->shared.down) &&
         read_named(call, tensors, "d_shared_gate_up_bias", &d->shared.gate_up_bias) &&
         read_named(call, tensors, "d_shared_down_bias", &d->shared.down_bias);
}

PyObject *rf_py_route_backward(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *given = NULL;
  PyObject *tensors = NULL;
  int in_place = 0; /* Routing has nothing to overwrite. */
  if (!PyArg_ParseTuple(arguments, "O!O!p", &PyTuple_Type, &given, &PyDict_Type, &tensors,
                        &in_place))
    return NULL;
  rf_call call = {0};
  rafter_routing routing;
  rafter_route_args forward;
  if (!rf_parse_route(&call, given, &forward, &routing)) return rf_call_end(&call, false);
  rafter_route_backward_args args = {RAFTER_ARGS(rafter_route_backward_args), .forward = &forward,
                                     .backend = forward.backend};
  bool ok = read_named_tokens(&call, tensors, "d_weights", &args.d_weights) &&
            read_named_tokens(&call, tensors, "d_logits", &args.d_logits) &&
            read_named(&call, tensors, "d_expert_scales", &args.d_expert_scales) &&
            rf_succeeded(
                rafter_route_backward_workspace_size(call.context, &args, &args.workspace_size)) &&
            rf_call_workspace(&call, args.workspace_size, &args.workspace);
  if (ok) RF_RUN(ok, rafter_route_backward(call.context, &args, call.stream));
  return rf_call_end(&call, ok);
}

PyObject *rf_py_experts_backward(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *given = NULL;
  PyObject *tensors = NULL;
  int in_place = 0;
  if (!PyArg_ParseTuple(arguments, "O!O!p", &PyTuple_Type, &given, &PyDict_Type, &tensors,
                        &in_place))
    return NULL;
  rf_call call = {0};
  rf_experts_call forward;
  expert_gradients d;
  if (!rf_parse_experts(&call, given, &forward) || !read_expert_gradients(&call, tensors, &d))
    return rf_call_end(&call, false);
  rafter_experts_backward_args args = {RAFTER_ARGS(rafter_experts_backward_args),
                                       .forward = &forward.args,
                                       .d_experts = &d.routed,
                                       .d_shared = forward.args.shared ? &d.shared : NULL,
                                       .flags = in_place ? RAFTER_MOE_BACKWARD_IN_PLACE : 0,
                                       .backend = forward.args.backend};
  bool ok = read_named_tokens(&call, tensors, "d_out", &args.d_out) &&
            read_named_tokens(&call, tensors, "d_x", &args.d_x) &&
            read_named_tokens(&call, tensors, "d_weights", &args.d_weights) &&
            read_named(&call, tensors, "d_shared_gate", &args.d_shared_gate) &&
            rf_succeeded(rafter_experts_backward_workspace_size(call.context, &args,
                                                                &args.workspace_size)) &&
            rf_call_workspace(&call, args.workspace_size, &args.workspace);
  if (ok) RF_RUN(ok, rafter_experts_backward(call.context, &args, call.stream));
  return rf_call_end(&call, ok);
}

PyObject *rf_py_moe_backward(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *given = NULL;
  PyObject *tensors = NULL;
  int in_place = 0;
  if (!PyArg_ParseTuple(arguments, "O!O!p", &PyTuple_Type, &given, &PyDict_Type, &tensors,
                        &in_place))
    return NULL;
  rf_call call = {0};
  rf_moe_call forward;
  expert_gradients d;
  if (!rf_parse_moe(&call, given, &forward) || !read_expert_gradients(&call, tensors, &d))
    return rf_call_end(&call, false);
  rafter_moe_backward_args args = {RAFTER_ARGS(rafter_moe_backward_args),
                                   .forward = &forward.args,
                                   .d_experts = &d.routed,
                                   .d_shared = forward.args.shared ? &d.shared : NULL,
                                   .flags = in_place ? RAFTER_MOE_BACKWARD_IN_PLACE : 0,
                                   .backend = forward.args.backend};
  bool ok =
      read_named_tokens(&call, tensors, "d_out", &args.d_out) &&
      read_named_tokens(&call, tensors, "d_weights", &args.d_weights) &&
      read_named_tokens(&call, tensors, "d_logits", &args.d_logits) &&
      read_named_tokens(&call, tensors, "d_x", &args.d_x) &&
      read_named_tokens(&call, tensors, "d_router_input", &args.d_router_input) &&
      read_named(&call, tensors, "d_router", &args.d_router) &&
      read_named(&call, tensors, "d_router_bias", &args.d_router_bias) &&
      read_named(&call, tensors, "d_expert_scales", &args.d_expert_scales) &&
      read_named(&call, tensors, "d_shared_gate", &args.d_shared_gate) &&
      rf_succeeded(rafter_moe_backward_workspace_size(call.context, &args, &args.workspace_size)) &&
      rf_call_workspace(&call, args.workspace_size, &args.workspace);
  if (ok) RF_RUN(ok, rafter_moe_backward(call.context, &args, call.stream));
  return rf_call_end(&call, ok);
}
