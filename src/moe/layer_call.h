/* The part of checking the arguments of moe.h that the backward pass shares. */
#pragma once

#include "moe/reader.h"

/* A layer's call, with today's versions of the structs that it points to. */
typedef struct rf_layer_call {
  rafter_moe_args args;
  rafter_routing routing;
  rafter_expert_weights experts, shared;
  rf_reader reader;
  struct rf_moe_plan *steps; /* Unless NULL, where to list them. */
  int total_experts;         /* Zero unless other ranks hold some. */
  bool is_past;              /* A backward pass asks, and ignores its out, workspace and backend. */
} rf_layer_call;

/* Reads the forward call of a backward one. Exactly one of `moe` and `experts` is given. */
rafter_status rf_read_past_layer(const rafter_moe_args *moe, const rafter_experts_args *experts,
                                 bool need_data, rf_layer_call *call, rf_moe_problem *problem);

typedef struct rf_route_call {
  rafter_route_args args;
  rafter_routing routing;
  rf_reader reader;
} rf_route_call;

/* Reads all of the struct called `name` but its weights and its backend. */
rafter_status rf_read_route_call(const char *name, const rafter_route_args *given, bool need_data,
                                 rf_route_call *call, rf_route_problem *problem);
