/* Attention's gradients in double precision: the cpu back end, and the terms that the lab checks
 * kernels with. Tokens count from the start of their tensor's batch entry. */
#pragma once

#include "attention/backward/problem.h"

typedef struct rf_query_terms {
  double q[RF_MAX_HEAD_DIM], d_out[RF_MAX_HEAD_DIM];
  double lse, delta;
} rf_query_terms;

typedef struct rf_key_terms {
  double k[RF_MAX_HEAD_DIM], v[RF_MAX_HEAD_DIM];
} rf_key_terms;

/* A visible pair adds d_product * k to dq, d_product * q to dk, and weight * d_out to dv. */
typedef struct rf_pair_terms {
  double logit, weight;
  double d_logit;
  double d_product; /* The gradient of q . k. */
} rf_pair_terms;

void rf_load_query_terms(const rf_backward_problem *problem, int index, int token, int head,
                         rf_query_terms *query);
void rf_load_key_terms(const rf_backward_problem *problem, int index, int token, int kv_head,
                       rf_key_terms *key);
rf_pair_terms rf_pair_terms_of(const rf_attention_problem *problem, const rf_query_terms *query,
                               const rf_key_terms *key);

/* What a query adds to the gradient of its head's sink. */
double rf_sink_term(const rf_attention_problem *problem, const rf_query_terms *query, int head);

void rf_backward_reference(const rf_backward_problem *problem);
