/* Checks a backward call and turns it into a problem. */
#include <stddef.h>

#include "attention/args.h"
#include "attention/backward/problem.h"
#include "core/operands.h"

#define FIRST_RELEASE_SIZE (offsetof(rafter_attention_backward_args, backend) + sizeof(int32_t))

enum { KNOWN_FLAGS = RAFTER_ATTENTION_BACKWARD_DETERMINISTIC };

static rafter_status read_forward(const rafter_context *context,
                                  const rafter_attention_backward_args *args, bool need_data,
                                  rafter_attention_args *forward, rf_attention_problem *problem) {
  RF_TRY(rf_attention_copy_args("forward", args->forward, forward));
  if (forward->q.dtype == RAFTER_F8_E4M3 || forward->k.dtype == RAFTER_F8_E4M3)
    return RF_UNSUPPORTED("%s has dtype e4m3; attention has gradients in fp16 and bf16 only",
                          forward->q.dtype == RAFTER_F8_E4M3 ? "q" : "k");
  if (rf_present(&forward->page_table))
    return RF_UNSUPPORTED("page_table is given; attention has gradients for dense and packed keys "
                          "only");
  if (!rf_present(&forward->lse))
    return RF_INVALID("lse is missing; give the forward call one, and pass it on as it was left");
  forward->workspace = args->workspace;
  forward->workspace_size = args->workspace_size;
  forward->backend = args->backend;
  forward->splits = 0;
  return rf_attention_read_args(context, forward, need_data, problem);
}

static rafter_status check_like(const char *name, const rafter_tensor *tensor,
                                const rafter_tensor *like) {
  RF_TRY(rf_check_tensor(name, tensor, RF_DTYPE(like->dtype), 0, RAFTER_MAX_RANK));
  return rf_check_shape(name, tensor, like->rank, like->shape);
}

static rafter_status read_gradient(const char *name, const rafter_tensor *tensor,
                                   const rafter_tensor *operand, rf_head_tensor *gradient) {
  RF_TRY(check_like(name, tensor, operand));
  *gradient = rf_head_tensor_of(tensor);
  return rf_check_rows(name, tensor,
                       tensor->device.type == RAFTER_DEVICE_CUDA ? RF_GPU_ROW_ALIGNMENT : 1);
}

static bool has_plain_rows(const rafter_tensor *tensor) {
  bool plain = rf_stride(tensor, 1) == 1 && (uintptr_t)tensor->data % RF_GPU_ROW_ALIGNMENT == 0;
  for (int d = 2; d <= tensor->rank; d++) {
    const int64_t bytes = rf_stride(tensor, d) * (int64_t)sizeof(uint16_t);
    if (rf_size(tensor, d) > 1 && (bytes == 0 || bytes % RF_GPU_ROW_ALIGNMENT)) plain = false;
  }
  return plain;
}

static rafter_status read_given_gradients(const rafter_attention_backward_args *args,
                                          const rafter_attention_args *forward,
                                          rf_backward_problem *problem) {
  RF_TRY(check_like("d_out", &args->d_out, &forward->out));
  problem->given_d_out = rf_head_tensor_of(&args->d_out);
  problem->given_d_out_column_stride = rf_stride(&args->d_out, 1);
  problem->copies_d_out = !has_plain_rows(&args->d_out);
  if (!rf_present(&args->d_lse)) return RAFTER_OK;
  RF_TRY(check_like("d_lse", &args->d_lse, &forward->lse));
  problem->d_lse = rf_row_values_of(&args->d_lse);
  return RAFTER_OK;
}

static rafter_status read_d_sinks(const rafter_tensor *d_sinks, const rafter_tensor *sinks,
                                  rf_backward_problem *problem) {
  if (!rf_present(d_sinks)) return RAFTER_OK;
  if (!rf_present(sinks)) return RF_INVALID("d_sinks is given, but the forward call has no sinks");
  RF_TRY(rf_check_tensor("d_sinks", d_sinks, RF_FLOAT_DTYPES, 1, 1));
  RF_TRY(rf_check_shape("d_sinks", d_sinks, 1, sinks->shape));
  problem->d_sinks = d_sinks->data;
  problem->d_sinks_dtype = (rafter_dtype)d_sinks->dtype;
  return rf_check_rows("d_sinks", d_sinks, 1);
}

static rafter_status check_memory(const rafter_attention_backward_args *args,
                                  const rafter_attention_args *forward, bool need_data) {
  const rf_operand all[] = {
      {"dq", &args->dq, RF_OUTPUT},
      {"dk", &args->dk, RF_OUTPUT},
      {"dv", &args->dv, RF_OUTPUT},
      {"d_sinks", &args->d_sinks, RF_OUTPUT},
      {"d_out", &args->d_out, RF_INPUT},
      {"d_lse", &args->d_lse, RF_INPUT},
      {"q", &forward->q, RF_INPUT},
      {"k", &forward->k, RF_INPUT},
      {"v", &forward->v, RF_INPUT},
      {"out", &forward->out, RF_INPUT},
      {"lse", &forward->lse, RF_INPUT},
      {"sinks", &forward->sinks, RF_INPUT},
      {"cu_seqlens_q", &forward->cu_seqlens_q, RF_INPUT},
      {"cu_seqlens_k", &forward->cu_seqlens_k, RF_INPUT},
      {"kv_lens", &forward->kv_lens, RF_INPUT},
  };
  const rafter_tensor workspace =
      rf_workspace_tensor(args->workspace, args->workspace_size, forward->q.device);
  return rf_check_operands(all, RF_COUNT(all), &workspace, need_data);
}

rafter_status rf_backward_read_args(const rafter_context *context,
                                    const rafter_attention_backward_args *args, bool need_data,
                                    rf_backward_problem *problem) {
  rafter_attention_backward_args call;
  RF_TRY(rf_read_struct("args", args, FIRST_RELEASE_SIZE, &call, sizeof call));
  if (call.flags & ~(uint32_t)KNOWN_FLAGS)
    return RF_UNSUPPORTED("flags is 0x%x; this version knows only the bits 0x%x", call.flags,
                          KNOWN_FLAGS);
  *problem =
      (rf_backward_problem){.deterministic = call.flags & RAFTER_ATTENTION_BACKWARD_DETERMINISTIC};
  rafter_attention_args forward;
  RF_TRY(read_forward(context, &call, need_data, &forward, &problem->forward));
  RF_TRY(read_given_gradients(&call, &forward, problem));
  RF_TRY(read_gradient("dq", &call.dq, &forward.q, &problem->dq));
  RF_TRY(read_gradient("dk", &call.dk, &forward.k, &problem->dk));
  RF_TRY(read_gradient("dv", &call.dv, &forward.v, &problem->dv));
  RF_TRY(read_d_sinks(&call.d_sinks, &forward.sinks, problem));
  return check_memory(&call, &forward, need_data);
}
