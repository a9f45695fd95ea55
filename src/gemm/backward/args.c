/* Checks the arguments of gemm_backward.h and turns them into a problem. */
#include "core/kernels.h"
#include "gemm/backward/problem.h"
#include "gemm/inputs.h"

#define OLDEST_ARGS_SIZE (offsetof(rafter_gemm_backward_args, reserved) + sizeof(int32_t))

/* A tensor on the device of `a`, whose shape is the last `rank` of the three sizes. */
static rafter_status check_like(const char *name, const rafter_tensor *tensor, uint32_t dtypes,
                                int rank, const int64_t sizes[3], const rafter_tensor *a) {
  RF_TRY(rf_check_tensor(name, tensor, dtypes, 1, 3));
  RF_TRY(rf_check_shape(name, tensor, rank, sizes + 3 - rank));
  return rf_check_device(name, tensor, a->device);
}

static rafter_status read_rows(const char *name, const rafter_tensor *tensor, bool need_data,
                               rf_dense_matrix *matrix) {
  RF_TRY(rf_check_writable(name, tensor));
  *matrix = rf_dense_matrix_of(tensor);
  return rf_check_dense_memory(name, tensor, 1, need_data);
}

static rafter_status read_gradients(const rafter_gemm_backward_args *args,
                                    const rafter_gemm_args *forward, bool need_data,
                                    rf_gemm_backward_problem *p) {
  const rafter_tensor *a = &forward->a, *d_out = &args->d_out;
  const int64_t batch = p->forward.batch, m = p->forward.m, n = p->forward.n, k = p->forward.k;
  const int rank = (int)rf_max(a->rank, forward->b.rank);
  const int token_rank = p->forward.groups.grouped ? 2 : rank;
  RF_TRY(check_like("d_out", d_out, RF_FLOAT_DTYPES, token_rank, (int64_t[]){batch, m, n}, a));
  if (need_data) RF_TRY(rf_check_data("d_out", d_out));
  p->d_out = (rf_any_matrix){d_out->data, d_out->dtype, rf_stride(d_out, 3), rf_stride(d_out, 2),
                             rf_stride(d_out, 1)};
  if (rf_present(&args->d_a)) {
    const uint32_t dtypes =
        rafter_dtype_bits(forward->b.dtype) == 16 ? RF_DTYPE(forward->b.dtype) : RF_HALF_DTYPES;
    RF_TRY(check_like("d_a", &args->d_a, dtypes, token_rank, (int64_t[]){batch, m, k}, a));
    RF_TRY(read_rows("d_a", &args->d_a, need_data, &p->d_a));
  }
  if (rf_present(&args->d_bias)) {
    RF_TRY(check_like("d_bias", &args->d_bias, RF_FLOAT_DTYPES, rank - 1, (int64_t[]){1, batch, n},
                      a));
    RF_TRY(read_rows("d_bias", &args->d_bias, need_data, &p->d_bias));
  }
  const int64_t sizes[] = {batch, n, k};
  const rafter_tensor like =
      rafter_tensor_contiguous(NULL, forward->b.dtype, a->device, rank, sizes + 3 - rank);
  return rf_read_weight_gradient("d_b", &args->d_b, &like, need_data, &p->d_b);
}

static rafter_status check_overlaps(const rafter_gemm_backward_args *args,
                                    const rafter_gemm_args *forward, int64_t workspace_bytes) {
  const rafter_tensor workspace =
      rafter_tensor_contiguous(args->workspace, RAFTER_U8, forward->a.device, 1, &workspace_bytes);
  const char *const names[] = {"workspace", "d_a", "d_b", "d_bias", "d_out"};
  const rafter_tensor *const tensors[] = {&workspace, &args->d_a, &args->d_b, &args->d_bias,
                                          &args->d_out};
  for (int written = 0; written < RF_COUNT(tensors) - 1; written++) {
    if (!rf_present(tensors[written])) continue;
    RF_TRY(rf_gemm_check_inputs_disjoint(names[written], tensors[written], forward));
    for (int other = written + 1; other < RF_COUNT(tensors); other++)
      if (rf_present(tensors[other]))
        RF_TRY(rf_check_disjoint(names[written], tensors[written], names[other], tensors[other]));
  }
  return RAFTER_OK;
}

rafter_status rf_gemm_backward_read_args(const rafter_context *context,
                                         const rafter_gemm_backward_args *given, bool need_data,
                                         rf_gemm_backward_problem *problem) {
  rafter_gemm_backward_args args;
  RF_TRY(rf_read_struct("args", given, OLDEST_ARGS_SIZE, &args, sizeof args));
  if (args.reserved) return RF_INVALID("reserved is %d; it must be 0", args.reserved);
  *problem = (rf_gemm_backward_problem){.call.workspace = need_data ? args.workspace : NULL};
  rafter_gemm_args forward;
  const bool need_a = rf_present(&args.d_b);
  RF_TRY(
      rf_gemm_read_inputs("forward", args.forward, need_data, need_a, &forward, &problem->forward));
  problem->b = forward.b;
  problem->scaled = rf_present(&forward.scale);
  RF_TRY(read_gradients(&args, &forward, need_data, problem));
  rf_backward_call *call = &problem->call;
  RF_TRY(rf_select_backend(context, RF_OP_MOE_BACKWARD, args.backend, forward.a.device,
                           &call->backend));
  call->list_steps =
      call->backend == RAFTER_BACKEND_CPU ? rf_gemm_backward_reference : rf_gemm_backward_steps;
  if (!need_data) return RAFTER_OK;
  const size_t needed = rf_pass_workspace_bytes(context, call);
  RF_TRY(rf_check_workspace(args.workspace, args.workspace_size, needed));
  forward.bias = (rafter_tensor){0};
  if (!need_a) forward.a = (rafter_tensor){.device = forward.a.device};
  return check_overlaps(&args, &forward, (int64_t)needed);
}
