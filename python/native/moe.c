#include "functions.h"
#include "operand.h"
#include "parallel.h"

static bool read_tensor(rf_call *call, const char *name, PyObject *object, rafter_tensor *tensor) {
  rf_strided array;
  return rf_read_input(call, name, object, &array) && rf_to_tensor(name, &array, tensor);
}

/* Reads [..., columns] as [tokens, columns], from a copy if its strides leave no other way. */
static bool read_tokens(rf_call *call, const char *name, PyObject *object, rf_reader read,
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
         read_tensor(call, "selection_bias", selection_bias, &routing->selection_bias) &&
         read_tensor(call, "expert_scales", expert_scales, &routing->expert_scales);
}

/* The C API's description of some experts, and what it points to. */
typedef struct expert_weights {
  rafter_expert_weights view;
  rf_operand gate_up, down;
} expert_weights;

static bool read_experts(rf_call *call, PyObject *fields, expert_weights *experts) {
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
         read_tensor(call, "gate_up_bias", given.gate_up_bias, &view->gate_up_bias) &&
         read_tensor(call, "down_bias", given.down_bias, &view->down_bias);
}

/* What rafter_experts and rafter_moe share. */
typedef struct expert_layer {
  rafter_experts_args args;
  expert_weights routed, shared;
  rafter_parallel *parallel; /* NULL unless other ranks hold some of the experts. */
} expert_layer;

/* Also binds the call to the device of x. */
static bool read_layer(rf_call *call, PyObject *fields, expert_layer *layer) {
  struct {
    PyObject *x, *out, *routed, *shared, *shared_gate, *backend;
  } given;
  rafter_experts_args *args = &layer->args;
  *args = (rafter_experts_args){RAFTER_ARGS(rafter_experts_args), .experts = &layer->routed.view};
  layer->parallel = NULL;
  if (!PyArg_ParseTuple(fields, "OOOOOIO|O&", &given.x, &given.out, &given.routed, &given.shared,
                        &given.shared_gate, &args->flags, &given.backend, rf_to_parallel,
                        &layer->parallel))
    return false;
  if (given.shared != Py_None) args->shared = &layer->shared.view;
  return rf_read_backend(given.backend, &args->backend) &&
         read_tokens(call, "x", given.x, rf_read_rows, &args->x) &&
         read_tokens(call, "out", given.out, rf_read_output, &args->out) &&
         read_experts(call, given.routed, &layer->routed) &&
         (!args->shared || read_experts(call, given.shared, &layer->shared)) &&
         read_tensor(call, "shared_gate", given.shared_gate, &args->shared_gate) &&
         rf_call_bind(call, given.x, args->x.device);
}

PyObject *rf_py_route(PyObject *module, PyObject *arguments) {
  (void)module;
  struct {
    PyObject *logits, *routing, *ids, *weights, *backend;
  } given;
  if (!PyArg_UnpackTuple(arguments, "route", 5, 5, &given.logits, &given.routing, &given.ids,
                         &given.weights, &given.backend))
    return NULL;
  rf_call call = {0};
  rafter_routing routing;
  rafter_route_args args = {RAFTER_ARGS(rafter_route_args), .routing = &routing};
  bool ok = rf_read_backend(given.backend, &args.backend) &&
            read_tokens(&call, "logits", given.logits, rf_read_input, &args.logits) &&
            read_routing(&call, given.routing, &routing) &&
            read_tokens(&call, "ids", given.ids, rf_read_output, &args.ids) &&
            read_tokens(&call, "weights", given.weights, rf_read_output, &args.weights) &&
            rf_call_bind(&call, given.logits, args.logits.device);
  if (ok) RF_RUN(ok, rafter_route(call.context, &args, call.stream));
  return rf_call_end(&call, ok);
}

PyObject *rf_py_experts(PyObject *module, PyObject *arguments) {
  (void)module;
  struct {
    PyObject *layer, *ids, *weights;
  } given;
  if (!PyArg_UnpackTuple(arguments, "experts", 3, 3, &given.layer, &given.ids, &given.weights))
    return NULL;
  rf_call call = {0};
  expert_layer layer;
  rafter_experts_args *args = &layer.args;
  bool ok = read_layer(&call, given.layer, &layer) &&
            read_tokens(&call, "ids", given.ids, rf_read_input, &args->ids) &&
            read_tokens(&call, "weights", given.weights, rf_read_input, &args->weights);
  if (ok && layer.parallel)
    return rf_call_end(&call, rf_run_parallel_experts(&call, layer.parallel, args));
  ok = ok &&
       rf_succeeded(rafter_experts_workspace_size(call.context, args, &args->workspace_size)) &&
       rf_call_workspace(&call, args->workspace_size, &args->workspace);
  if (ok) RF_RUN(ok, rafter_experts(call.context, args, call.stream));
  return rf_call_end(&call, ok);
}

PyObject *rf_py_moe(PyObject *module, PyObject *arguments) {
  (void)module;
  struct {
    PyObject *layer, *router, *router_bias, *router_input, *routing, *ids, *weights;
  } given;
  if (!PyArg_UnpackTuple(arguments, "moe", 7, 7, &given.layer, &given.router, &given.router_bias,
                         &given.router_input, &given.routing, &given.ids, &given.weights))
    return NULL;
  rf_call call = {0};
  expert_layer layer;
  if (!read_layer(&call, given.layer, &layer)) return rf_call_end(&call, false);
  rafter_routing routing;
  rafter_moe_args args = {RAFTER_ARGS(rafter_moe_args), .x = layer.args.x,
                          .routing = &routing,          .experts = layer.args.experts,
                          .shared = layer.args.shared,  .shared_gate = layer.args.shared_gate,
                          .out = layer.args.out,        .flags = layer.args.flags,
                          .backend = layer.args.backend};
  bool ok =
      read_tensor(&call, "router", given.router, &args.router) &&
      read_tensor(&call, "router_bias", given.router_bias, &args.router_bias) &&
      read_tokens(&call, "router_input", given.router_input, rf_read_rows, &args.router_input) &&
      read_routing(&call, given.routing, &routing) &&
      read_tokens(&call, "ids", given.ids, rf_read_output, &args.ids) &&
      read_tokens(&call, "weights", given.weights, rf_read_output, &args.weights);
  if (ok && layer.parallel)
    return rf_call_end(&call, rf_run_parallel_moe(&call, layer.parallel, &args));
  ok = ok && rf_succeeded(rafter_moe_workspace_size(call.context, &args, &args.workspace_size)) &&
       rf_call_workspace(&call, args.workspace_size, &args.workspace);
  if (ok) RF_RUN(ok, rafter_moe(call.context, &args, call.stream));
  return rf_call_end(&call, ok);
}
