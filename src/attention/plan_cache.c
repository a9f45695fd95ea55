/* A model's layers attend in one or two shapes, so each thread remembers its latest plans. */
#include "attention/plan_cache.h"

#include <string.h>

typedef struct remembered_plan {
  rf_attention_problem problem;
  int device, sm_count;
  rf_attention_plan plan;
} remembered_plan;

enum { REMEMBERED_PLANS = 4 };

/* A planner asks of an address only whether it is NULL. */
static void *presence(const void *address) {
  static int32_t somewhere;
  return address ? &somewhere : NULL;
}

static void forget_data(rf_attention_problem *problem) {
  rf_head_tensor *const tensors[] = {&problem->q, &problem->k, &problem->v, &problem->out,
                                     &problem->lse};
  for (size_t i = 0; i < sizeof tensors / sizeof tensors[0]; i++)
    tensors[i]->data = presence(tensors[i]->data);
  rf_descale *const descales[] = {&problem->q_descale, &problem->k_descale, &problem->v_descale};
  for (size_t i = 0; i < sizeof descales / sizeof descales[0]; i++)
    descales[i]->values = presence(descales[i]->values);
  problem->cu_seqlens_q = presence(problem->cu_seqlens_q);
  problem->cu_seqlens_k = presence(problem->cu_seqlens_k);
  problem->kv_lens = presence(problem->kv_lens);
  problem->page_table = presence(problem->page_table);
  problem->sinks = presence(problem->sinks);
  problem->workspace = presence(problem->workspace);
}

rafter_status rf_attention_choose_or_recall(const rafter_context *context,
                                            const rf_attention_problem *problem,
                                            rf_attention_plan *plan) {
  static _Thread_local remembered_plan recent[REMEMBERED_PLANS];
  static _Thread_local unsigned oldest;
  remembered_plan asked = {*problem, context->device.index, context->gpu.sm_count, {0}};
  forget_data(&asked.problem);
  /* Bytes cover whatever a planner may come to read. Padding that differs costs only a choice. */
  for (int i = 0; i < REMEMBERED_PLANS; i++)
    if (memcmp(&recent[i], &asked, offsetof(remembered_plan, plan)) == 0) {
      *plan = recent[i].plan;
      return RAFTER_OK;
    }
  RF_TRY(rf_attention_choose(&context->gpu, problem, &asked.plan));
  recent[oldest++ % REMEMBERED_PLANS] = asked;
  *plan = asked.plan;
  return RAFTER_OK;
}
