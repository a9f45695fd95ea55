#include "moe.h"

#include "functions.h"
#include "workspace.h"

bool rf_read_tokens(rf_call *call, const char *name, PyObject *object, rf_reader read,
                    rafter_tensor *tensor) {
  rf_strided array;
  if (!read(call, name, object, &array)) return false;
  if (!rf_has_unit_stride(&array, false) || !rf_fold(&array, 0)) {
    if (read == rf_read_output) return rf_refuse_strides(name);
    if (!rf_read_copy(call, name, object, &array) || !rf_fold(&array, 0)) return false;
  }
  return rf_to_tensor(name, &array, tensor);
}

static bool read_routing(rf_call *call, PyObject *fields, rafter_routing *routing) {
  PyObject *selection_bias = NULL;
  PyObject *expert_scales = NULL;
  *routing = (rafter_routing){RAFTER_ARGS(rafter_routing)};
  return PyArg_ParseTuple(fields, "OOiipiif", &selection_bias, &expert_scales, &routing->top_k,
                          &routing->score, &routing->renormalize, &routing->groups,
                          &routing->top_groups, &routing->routed_scale) &&
         rf_read_tensor(call, "selection_bias", selection_bias, &routing->selection_bias) &&
         rf_read_tensor(call, "expert_scales", expert_scales, &routing->expert_scales);
}

static bool read_experts(rf_call *call, PyObject *fields, rf_expert_weights *experts) {
  struct {
    PyObject *gate_up, *down, *gate_up_bias, *down_bias;
  } given;
  rafter_expert_weights *view = &experts->view;
  *view = (rafter_expert_weights){RAFTER_ARGS(rafter_expert_weights)};
  return PyArg_ParseTuple(fields, "OOOOip", &given.gate_up, &given.down, &given.gate_up_bias,
                          &given.down_bias, &view->activation, &view->interleaved) &&
         rf_read_operand(call, "gate_up", given.gate_up, rf_read_input, &experts->gate_up) &&
         rf_read_operand(call, "down", given.down, rf_read_input, &experts->down) &&
         rf_view_matrices("gate_up", &experts->gate_up, &view->gate_up) &&
         rf_view_matrices("down", &experts->down, &view->down) &&
         rf_read_tensor(call, "gate_up_bias", given.gate_up_bias, &view->gate_up_bias) &&
         rf_read_tensor(call, "down_bias", given.down_bias, &view->down_bias);
}

/* Also binds the call to the device of x. */
static bool read_layer(rf_call *call, PyObject *fields, rf_experts_call *layer) {
  struct {
    PyObject *x, *out, *routed, *shared, *shared_gate, *backend, *parallel, *kept, *shared_kept;
  } given = {.parallel = Py_None, .kept = Py_None, .shared_kept = Py_None};
  rafter_experts_args *args = &layer->args;
  *args = (rafter_experts_args){RAFTER_ARGS(rafter_experts_args), .experts = &layer->routed.view};
  if (!PyArg_ParseTuple(fields, "OOOOOIO|OOO", &given.x, &given.out, &given.routed, &given.shared,
                        &given.shared_gate, &args->flags, &given.backend, &given.parallel,
                        &given.kept, &given.shared_kept))
    return false;
  layer->parallel = NULL;
  if (given.parallel != Py_None && !rf_to_parallel(given.parallel, &layer->parallel)) return false;
  if (given.shared != Py_None) args->shared = &layer->shared.view;
  return rf_read_backend(given.backend, &args->backend) &&
         rf_read_tokens(call, "x", given.x, rf_read_rows, &args->x) &&
         rf_read_tokens(call, "out", given.out, rf_read_output, &args->out) &&
         read_experts(call, given.routed, &layer->routed) &&
         (!args->shared || read_experts(call, given.shared, &layer->shared)) &&
         rf_read_tensor(call, "shared_gate", given.shared_gate, &args->shared_gate) &&
         rf_read_tensor(call, "preactivations", given.kept, &args->preactivations) &&
         rf_read_tensor(call, "preactivations", given.shared_kept, &args->shared_preactivations) &&
         rf_call_bind(call, given.x, args->x.device);
}

bool rf_parse_route(rf_call *call, PyObject *arguments, rafter_route_args *args,
                    rafter_routing *routing) {
  struct {
    PyObject *logits, *routing, *ids, *weights, *backend;
  } given;
  *args = (rafter_route_args){RAFTER_ARGS(rafter_route_args), .routing = routing};
  return PyArg_UnpackTuple(arguments, "route", 5, 5, &given.logits, &given.routing, &given.ids,
                           &given.weights, &given.backend) &&
         rf_read_backend(given.backend, &args->backend) &&
         rf_read_tokens(call, "logits", given.logits, rf_read_input, &args->logits) &&
         read_routing(call, given.routing, routing) &&
         rf_read_tokens(call, "ids", given.ids, rf_read_output, &args->ids) &&
         rf_read_tokens(call, "weights", given.weights, rf_read_output, &args->weights) &&
         rf_call_bind(call, given.logits, args->logits.device);
}

bool rf_parse_experts(rf_call *call, PyObject *arguments, rf_experts_call *parsed) {
  struct {
    PyObject *layer, *ids, *weights;
  } given;
  return PyArg_UnpackTuple(arguments, "experts", 3, 3, &given.layer, &given.ids, &given.weights) &&
         read_layer(call, given.layer, parsed) &&
         rf_read_tokens(call, "ids", given.ids, rf_read_input, &parsed->args.ids) &&
         rf_read_tokens(call, "weights", given.weights, rf_read_input, &parsed->args.weights);
}

bool rf_parse_moe(rf_call *call, PyObject *arguments, rf_moe_call *parsed) {
  struct {
    PyObject *layer, *router, *router_bias, *router_input, *routing, *ids, *weights, *logits;
  } given = {.logits = Py_None};
  if (!PyArg_UnpackTuple(arguments, "moe", 7, 8, &given.layer, &given.router, &given.router_bias,
                         &given.router_input, &given.routing, &given.ids, &given.weights,
                         &given.logits) ||
      !read_layer(call, given.layer, &parsed->layer))
    return false;
  const rafter_experts_args *layer = &parsed->layer.args;
  rafter_moe_args *args = &parsed->args;
  *args = (rafter_moe_args){RAFTER_ARGS(rafter_moe_args),
                            .x = layer->x,
                            .routing = &parsed->routing,
                            .experts = layer->experts,
                            .shared = layer->shared,
                            .shared_gate = layer->shared_gate,
                            .out = layer->out,
                            .flags = layer->flags,
                            .backend = layer->backend,
                            .preactivations = layer->preactivations,
                            .shared_preactivations = layer->shared_preactivations};
  return rf_read_tensor(call, "router", given.router, &args->router) &&
         rf_read_tensor(call, "router_bias", given.router_bias, &args->router_bias) &&
         rf_read_tokens(call, "router_input", given.router_input, rf_read_rows,
                        &args->router_input) &&
         read_routing(call, given.routing, &parsed->routing) &&
         rf_read_tokens(call, "ids", given.ids, rf_read_output, &args->ids) &&
         rf_read_tokens(call, "weights", given.weights, rf_read_output, &args->weights) &&
         rf_read_tensor(call, "logits", given.logits, &args->logits);
}

PyObject *rf_py_route(PyObject *module, PyObject *arguments) {
  (void)module;
  rf_call call = {0};
  rafter_routing routing;
  rafter_route_args args;
  bool ok = rf_parse_route(&call, arguments, &args, &routing);
  if (ok) RF_RUN(ok, rafter_route(call.context, &args, call.stream));
  return rf_call_end(&call, ok);
}

PyObject *rf_py_experts(PyObject *module, PyObject *arguments) {
  (void)module;
  rf_call call = {0};
  rf_experts_call parsed;
  rafter_experts_args *args = &parsed.args;
  if (!rf_parse_experts(&call, arguments, &parsed)) return rf_call_end(&call, false);
  if (parsed.parallel)
    return rf_call_end(&call, rf_run_parallel_experts(&call, parsed.parallel, args));
  return rf_call_end(&call, rf_run_experts(&call, args));
}

PyObject *rf_py_moe(PyObject *module, PyObject *arguments) {
  (void)module;
  rf_call call = {0};
  rf_moe_call parsed;
  rafter_moe_args *args = &parsed.args;
  if (!rf_parse_moe(&call, arguments, &parsed)) return rf_call_end(&call, false);
  if (parsed.layer.parallel)
    return rf_call_end(&call, rf_run_parallel_moe(&call, parsed.layer.parallel, args));
  return rf_call_end(&call, rf_run_moe(&call, args));
}
