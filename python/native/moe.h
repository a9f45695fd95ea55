/* Parsing the arguments of the MoE layer's functions, which its backward pass is given too. */
#ifndef RAFTER_PYTHON_MOE_H
#define RAFTER_PYTHON_MOE_H

#include "operand.h"
#include "parallel.h"

/* Each of these is a struct of the C API, with what it points to. */
typedef struct rf_expert_weights {
  rafter_expert_weights view;
  rf_operand gate_up, down;
} rf_expert_weights;

typedef struct rf_experts_call {
  rafter_experts_args args;
  rf_expert_weights routed, shared;
  rafter_parallel *parallel; /* NULL unless other ranks hold some of the experts. */
} rf_experts_call;

typedef struct rf_moe_call {
  rafter_moe_args args;
  rafter_routing routing;
  rf_experts_call layer;
} rf_moe_call;

/* Each also binds the call to its tensors' device. */
bool rf_parse_route(rf_call *call, PyObject *arguments, rafter_route_args *args,
                    rafter_routing *routing);
bool rf_parse_experts(rf_call *call, PyObject *arguments, rf_experts_call *parsed);
bool rf_parse_moe(rf_call *call, PyObject *arguments, rf_moe_call *parsed);

/* Reads [..., columns] as [tokens, columns], from a copy if its strides leave no other way. */
bool rf_read_tokens(rf_call *call, const char *name, PyObject *object, rf_reader read,
                    rafter_tensor *tensor);

#endif
