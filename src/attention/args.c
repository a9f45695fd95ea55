/* Checks an attention call and turns it into a problem. */
#include <inttypes.h>
#include <math.h>
#include <stddef.h>

#include "attention/args.h"
#include "core/kernels.h"
#include "core/operands.h"

#define FIRST_RELEASE_SIZE (offsetof(rafter_attention_args, reserved) + sizeof(int32_t))
#define OPERAND_DTYPES (RF_HALF_DTYPES | RF_DTYPE(RAFTER_F8_E4M3))

enum {
  KNOWN_FLAGS = RAFTER_ATTENTION_CAUSAL | RAFTER_ATTENTION_WINDOW_LEFT |
                RAFTER_ATTENTION_WINDOW_RIGHT | RAFTER_ATTENTION_SCALE | RAFTER_ATTENTION_TOP_LEFT,
  /* Far enough below RF_NO_WINDOW that a ragged tile's overhang cannot overflow either. */
  LARGEST_COUNT = 1000000000,
  MOST_HEADS = 65535,
};

/* Where the dimensions of q, k, v and out are, counted from the last. */
enum { DIM = 1, HEADS = 2, TOKENS = 3, BATCH = 4 };

static rafter_status check_count(const char *name, const char *unit, int64_t count, int most) {
  if (count <= most) return RAFTER_OK;
  return RF_UNSUPPORTED("%s has %" PRId64 " %s; the most is %d", name, count, unit, most);
}

/* The rank says which layout is meant, so a wrong one is explained by the layouts. */
static rafter_status check_operand(const char *name, const rafter_tensor *tensor, uint32_t dtypes,
                                   const char *offsets_name, const rafter_tensor *offsets) {
  RF_TRY(rf_check_tensor(name, tensor, dtypes, 0, RAFTER_MAX_RANK));
  if (tensor->quantization)
    return RF_UNSUPPORTED("%s has a quantization; attention takes descales instead", name);
  if (rf_present(offsets) && tensor->rank != 3)
    return RF_INVALID("%s has shape %s; with %s it must be [tokens, heads, dim]", name,
                      rf_shape_text(tensor).text, offsets_name);
  if (!rf_present(offsets) && tensor->rank != 4)
    return RF_INVALID("%s has shape %s; it must be [batch, length, heads, dim], or come with %s as "
                      "[tokens, heads, dim]",
                      name, rf_shape_text(tensor).text, offsets_name);
  RF_TRY(check_count(name, "sequences or pages", rf_size(tensor, BATCH), LARGEST_COUNT));
  RF_TRY(check_count(name, "tokens", rf_size(tensor, TOKENS), LARGEST_COUNT));
  RF_TRY(check_count(name, "heads", rf_size(tensor, HEADS), MOST_HEADS));
  if (rf_size(tensor, HEADS) == 0)
    return RF_INVALID("%s has shape %s; it needs at least one head", name,
                      rf_shape_text(tensor).text);

  const bool on_gpu = tensor->device.type == RAFTER_DEVICE_CUDA;
  const int multiple = on_gpu && tensor->dtype == RAFTER_F8_E4M3 ? RF_GPU_ROW_ALIGNMENT : 8;
  const int64_t dim = rf_size(tensor, DIM);
  if (dim == 0 || dim % multiple || dim > RF_MAX_HEAD_DIM)
    return RF_UNSUPPORTED(
        "%s has head dim %" PRId64 "; in %s it must be a multiple of %d, from %d to %d", name, dim,
        rafter_dtype_name(tensor->dtype), multiple, multiple, RF_MAX_HEAD_DIM);
  return rf_check_rows(name, tensor, on_gpu ? RF_GPU_ROW_ALIGNMENT : 1);
}

static rafter_status check_shape_but_dim(const char *name, const rafter_tensor *tensor,
                                         const rafter_tensor *like, int64_t dim) {
  rafter_tensor wanted = *like;
  wanted.shape[like->rank - 1] = dim;
  return rf_check_shape(name, tensor, wanted.rank, wanted.shape);
}

rf_head_tensor rf_head_tensor_of(const rafter_tensor *tensor) {
  return (rf_head_tensor){tensor->data, (rafter_dtype)tensor->dtype, rf_stride(tensor, BATCH),
                          rf_stride(tensor, TOKENS), rf_stride(tensor, HEADS)};
}

rf_head_tensor rf_row_values_of(const rafter_tensor *tensor) {
  return (rf_head_tensor){.data = tensor->data,
                          .dtype = RAFTER_F32,
                          .batch_stride = rf_stride(tensor, 3),
                          .head_stride = rf_stride(tensor, 2),
                          .token_stride = rf_stride(tensor, 1)};
}

static rafter_status read_operands(const rafter_attention_args *args,
                                   rf_attention_problem *problem) {
  const rafter_tensor *q = &args->q;
  const rafter_tensor *k = &args->k;
  const rafter_tensor *v = &args->v;
  if (rf_present(&args->page_table) && rf_present(&args->cu_seqlens_k))
    return RF_UNSUPPORTED("cu_seqlens_k is given with page_table; give the lengths of paged "
                          "sequences in kv_lens");
  RF_TRY(check_operand("q", q, OPERAND_DTYPES, "cu_seqlens_q", &args->cu_seqlens_q));
  const uint32_t key_dtypes = RF_DTYPE(q->dtype) | RF_DTYPE(RAFTER_F8_E4M3);
  const uint32_t out_dtypes = q->dtype == RAFTER_F8_E4M3 ? RF_HALF_DTYPES : RF_DTYPE(q->dtype);
  RF_TRY(check_operand("k", k, key_dtypes, "cu_seqlens_k", &args->cu_seqlens_k));
  RF_TRY(check_operand("v", v, RF_DTYPE(k->dtype), "cu_seqlens_k", &args->cu_seqlens_k));
  RF_TRY(check_operand("out", &args->out, out_dtypes, "cu_seqlens_q", &args->cu_seqlens_q));
  RF_TRY(check_shape_but_dim("k", k, k, rf_size(q, DIM)));
  RF_TRY(check_shape_but_dim("v", v, k, rf_size(v, DIM)));
  RF_TRY(check_shape_but_dim("out", &args->out, q, rf_size(v, DIM)));

  problem->heads = (int)rf_size(q, HEADS);
  problem->kv_heads = (int)rf_size(k, HEADS);
  if (problem->heads % problem->kv_heads)
    return RF_INVALID("q has %d heads and k has %d; q's must be a multiple of k's, and the layout "
                      "is [..., tokens, heads, dim]",
                      problem->heads, problem->kv_heads);
  problem->qk_dim = (int)rf_size(q, DIM);
  problem->v_dim = (int)rf_size(v, DIM);
  problem->q_capacity = (int)rf_size(q, TOKENS);
  problem->k_capacity = (int)rf_size(k, TOKENS);
  problem->q = rf_head_tensor_of(q);
  problem->k = rf_head_tensor_of(k);
  problem->v = rf_head_tensor_of(v);
  problem->out = rf_head_tensor_of(&args->out);
  return RAFTER_OK;
}

/* An optional contiguous vector. */
static rafter_status check_vector(const char *name, const rafter_tensor *tensor, uint32_t dtypes,
                                  int64_t length) {
  if (!rf_present(tensor)) return RAFTER_OK;
  RF_TRY(rf_check_tensor(name, tensor, dtypes, 1, 1));
  RF_TRY(rf_check_shape(name, tensor, 1, &length));
  return rf_check_rows(name, tensor, 1);
}

static rafter_status read_batch(const rafter_attention_args *args, rf_attention_problem *problem) {
  const rafter_tensor *offsets = &args->cu_seqlens_q;
  if (!rf_present(offsets)) {
    problem->batch = (int)rf_size(&args->q, BATCH);
    return RAFTER_OK;
  }
  RF_TRY(rf_check_tensor("cu_seqlens_q", offsets, RF_DTYPE(RAFTER_I32), 1, 1));
  if (offsets->shape[0] == 0)
    return RF_INVALID("cu_seqlens_q is empty; it must hold batch + 1 offsets");
  RF_TRY(check_count("cu_seqlens_q", "sequences", offsets->shape[0] - 1, LARGEST_COUNT));
  problem->batch = (int)offsets->shape[0] - 1;
  return rf_check_rows("cu_seqlens_q", offsets, 1);
}

static rafter_status read_pages(const rafter_attention_args *args, rf_attention_problem *problem) {
  const rafter_tensor *table = &args->page_table;
  RF_TRY(rf_check_tensor("page_table", table, RF_DTYPE(RAFTER_I32), 2, 2));
  RF_TRY(rf_check_shape("page_table", table, 2, (int64_t[]){problem->batch, table->shape[1]}));
  RF_TRY(rf_check_rows("page_table", table, 1));
  RF_TRY(check_count("page_table", "columns", table->shape[1], LARGEST_COUNT));
  const int64_t page_count = rf_size(&args->k, BATCH);
  const int64_t page_size = rf_size(&args->k, TOKENS);
  const int64_t capacity = page_count ? table->shape[1] * page_size : 0;
  RF_TRY(check_count("page_table", "keys to a row", capacity, LARGEST_COUNT));
  problem->k_capacity = (int)capacity;
  if (capacity == 0) return RAFTER_OK; /* There is no page to clamp an id to, and none is needed. */
  problem->page_table = table->data;
  problem->page_table_stride = rf_stride(table, 2);
  problem->page_size = (int)page_size;
  problem->page_count = (int)page_count;
  return RAFTER_OK;
}

static rafter_status read_sequences(const rafter_attention_args *args,
                                    rf_attention_problem *problem) {
  const uint32_t int32 = RF_DTYPE(RAFTER_I32);
  RF_TRY(read_batch(args, problem));
  RF_TRY(check_vector("cu_seqlens_k", &args->cu_seqlens_k, int32, problem->batch + 1));
  RF_TRY(check_vector("kv_lens", &args->kv_lens, int32, problem->batch));
  problem->cu_seqlens_q = args->cu_seqlens_q.data;
  problem->cu_seqlens_k = args->cu_seqlens_k.data;
  problem->kv_lens = args->kv_lens.data;
  if (rf_present(&args->page_table)) return read_pages(args, problem);
  if (!rf_present(&args->cu_seqlens_k) && rf_size(&args->k, BATCH) != problem->batch)
    return RF_INVALID("k has shape %s, but there are %d sequences of queries; give each its keys, "
                      "or a page_table",
                      rf_shape_text(&args->k).text, problem->batch);
  return RAFTER_OK;
}

static rafter_status read_lse(const rafter_attention_args *args, rf_attention_problem *problem) {
  const rafter_tensor *lse = &args->lse;
  if (!rf_present(lse)) return RAFTER_OK;
  const int64_t dense_shape[] = {problem->batch, problem->heads, problem->q_capacity};
  const int rank = args->q.rank - 1;
  RF_TRY(rf_check_tensor("lse", lse, RF_DTYPE(RAFTER_F32), 0, RAFTER_MAX_RANK));
  RF_TRY(rf_check_shape("lse", lse, rank, dense_shape + 3 - rank));
  problem->lse = rf_row_values_of(lse);
  return RAFTER_OK;
}

static rafter_status read_descale(const char *name, const rafter_tensor *given,
                                  const rafter_tensor *operand, bool need_data,
                                  const rf_attention_problem *problem, rf_descale *descale) {
  *descale = (rf_descale){.constant = 1};
  if (!rf_present(given)) return RAFTER_OK;
  if (operand->dtype != RAFTER_F8_E4M3)
    return RF_UNSUPPORTED("%s is given, but %c has dtype %s; only e4m3 operands take a descale",
                          name, name[0], rafter_dtype_name(operand->dtype));
  RF_TRY(rf_check_tensor(name, given, RF_DTYPE(RAFTER_F32), 0, 2));
  if ((rf_size(given, 1) != 1 && rf_size(given, 1) != problem->kv_heads) ||
      (rf_size(given, 2) != 1 && rf_size(given, 2) != problem->batch))
    return RF_INVALID("%s has shape %s; it must be one value, [%d] for the KV heads, or [%d, %d]",
                      name, rf_shape_text(given).text, problem->kv_heads, problem->batch,
                      problem->kv_heads);
  if (need_data) RF_TRY(rf_check_data(name, given));
  if (given->device.type == RAFTER_DEVICE_CPU && rf_element_count(given) == 1) {
    if (need_data) descale->constant = *(const float *)given->data;
    if (isfinite(descale->constant)) return RAFTER_OK;
    return RF_INVALID("%s is %g; it must be finite", name, descale->constant);
  }
  *descale = (rf_descale){given->data, 1, rf_stride(given, 2), rf_stride(given, 1)};
  return rf_check_device(name, given, operand->device);
}

static rafter_status read_window(const char *name, int32_t given, bool applies, const char *flag,
                                 int *window) {
  if (!applies && given != 0)
    return RF_INVALID("%s is %d, but flags lacks %s; set the flag, or leave the field zero", name,
                      given, flag);
  if (given < 0)
    return RF_INVALID("%s is %d; it must be 0 or more, and clearing %s lifts the limit", name,
                      given, flag);
  *window = applies ? (int)rf_min(given, RF_NO_WINDOW) : RF_NO_WINDOW;
  return RAFTER_OK;
}

static rafter_status read_scoring(const rafter_attention_args *args,
                                  rf_attention_problem *problem) {
  const uint32_t flags = args->flags;
  if (flags & ~(uint32_t)KNOWN_FLAGS)
    return RF_UNSUPPORTED("flags is 0x%x; this version knows only the bits 0x%x", flags,
                          KNOWN_FLAGS);
  RF_TRY(read_window("window_left", args->window_left, flags & RAFTER_ATTENTION_WINDOW_LEFT,
                     "RAFTER_ATTENTION_WINDOW_LEFT", &problem->window_left));
  RF_TRY(read_window("window_right", args->window_right, flags & RAFTER_ATTENTION_WINDOW_RIGHT,
                     "RAFTER_ATTENTION_WINDOW_RIGHT", &problem->window_right));
  if (flags & RAFTER_ATTENTION_CAUSAL) problem->window_right = 0;
  problem->top_left = flags & RAFTER_ATTENTION_TOP_LEFT;

  if (!isfinite(args->scale)) return RF_INVALID("scale is %g; it must be finite", args->scale);
  const bool has_scale = args->scale != 0 || (flags & RAFTER_ATTENTION_SCALE);
  problem->scale = has_scale ? args->scale : (float)(1 / sqrt(problem->qk_dim));
  /* Kernels divide by the cap and multiply by it, and neither may leave FP32's range. */
  if (args->softcap != 0 && !(args->softcap >= 1e-12F && args->softcap <= 1e12F))
    return RF_INVALID("softcap is %g; it must be from 1e-12 to 1e12, or 0 for none", args->softcap);
  problem->softcap = args->softcap;

  RF_TRY(check_vector("sinks", &args->sinks, RF_FLOAT_DTYPES, problem->heads));
  problem->sinks = args->sinks.data;
  problem->sinks_dtype = (rafter_dtype)args->sinks.dtype;
  return RAFTER_OK;
}

static rafter_status read_hint(const char *name, int32_t given, bool lengths_vary, int capacity,
                               int *hint) {
  if (given < 0) return RF_INVALID("%s is %d; it must be a length, or 0 if unknown", name, given);
  *hint = (int)rf_max(given && lengths_vary ? rf_min(given, capacity) : capacity, 1);
  return RAFTER_OK;
}

static rafter_status read_planning(const rafter_context *context, const rafter_attention_args *args,
                                   rf_attention_problem *problem) {
  RF_TRY(read_hint("max_seqlen_q", args->max_seqlen_q, rf_present(&args->cu_seqlens_q),
                   problem->q_capacity, &problem->max_seqlen_q));
  RF_TRY(read_hint("max_seqlen_k", args->max_seqlen_k,
                   rf_present(&args->cu_seqlens_k) || rf_present(&args->kv_lens),
                   problem->k_capacity, &problem->max_seqlen_k));
  if (args->splits < 0)
    return RF_INVALID("splits is %d; it must be positive, or 0 for the planner's choice",
                      args->splits);
  problem->splits = args->splits;
  problem->workspace = args->workspace;
  problem->workspace_size = args->workspace_size;
  RF_TRY(rf_select_backend(context, RF_OP_ATTENTION, args->backend, args->q.device,
                           &problem->backend));
  if (args->q.dtype == RAFTER_F8_E4M3 && problem->backend == RAFTER_BACKEND_SM80)
    return RF_UNSUPPORTED("q has dtype e4m3, which needs backend sm90; backend sm80 takes fp16 or "
                          "bf16 queries");
  return RAFTER_OK;
}

static rafter_status check_memory(const rafter_attention_args *args, bool need_data) {
  const rf_operand all[] = {
      {"out", &args->out, RF_OUTPUT},
      {"lse", &args->lse, RF_OUTPUT},
      {"q", &args->q, RF_INPUT},
      {"k", &args->k, RF_INPUT},
      {"v", &args->v, RF_INPUT},
      {"sinks", &args->sinks, RF_INPUT},
      {"cu_seqlens_q", &args->cu_seqlens_q, RF_INPUT},
      {"cu_seqlens_k", &args->cu_seqlens_k, RF_INPUT},
      {"kv_lens", &args->kv_lens, RF_INPUT},
      {"page_table", &args->page_table, RF_INPUT},
      {"q_descale", &args->q_descale, RF_INPUT_ON_ANY_DEVICE},
      {"k_descale", &args->k_descale, RF_INPUT_ON_ANY_DEVICE},
      {"v_descale", &args->v_descale, RF_INPUT_ON_ANY_DEVICE},
  };
  const rafter_tensor workspace =
      rf_workspace_tensor(args->workspace, args->workspace_size, args->q.device);
  return rf_check_operands(all, RF_COUNT(all), &workspace, need_data);
}

/* Planners tell an option by its pointer, so they must see one even if the caller has none yet. */
static void stand_in_for_missing_data(rafter_attention_args *args) {
  static max_align_t never_accessed;
  rafter_tensor *const options[] = {&args->lse,          &args->sinks,     &args->cu_seqlens_q,
                                    &args->cu_seqlens_k, &args->kv_lens,   &args->page_table,
                                    &args->q_descale,    &args->k_descale, &args->v_descale};
  for (int i = 0; i < RF_COUNT(options); i++)
    if (rf_present(options[i]) && !options[i]->data) options[i]->data = &never_accessed;
}

rafter_status rf_attention_copy_args(const char *name, const rafter_attention_args *args,
                                     rafter_attention_args *copy) {
  return rf_read_struct(name, args, FIRST_RELEASE_SIZE, copy, sizeof *copy);
}

rafter_status rf_attention_read_args(const rafter_context *context,
                                     const rafter_attention_args *args, bool need_data,
                                     rf_attention_problem *problem) {
  rafter_attention_args call;
  RF_TRY(rf_attention_copy_args("args", args, &call));
  if (call.reserved) return RF_INVALID("reserved is %d; it must be 0", call.reserved);
  if (!need_data) stand_in_for_missing_data(&call);
  *problem = (rf_attention_problem){0};
  RF_TRY(read_operands(&call, problem));
  RF_TRY(read_sequences(&call, problem));
  RF_TRY(read_lse(&call, problem));
  RF_TRY(read_scoring(&call, problem));
  RF_TRY(
      read_descale("q_descale", &call.q_descale, &call.q, need_data, problem, &problem->q_descale));
  RF_TRY(
      read_descale("k_descale", &call.k_descale, &call.k, need_data, problem, &problem->k_descale));
  RF_TRY(
      read_descale("v_descale", &call.v_descale, &call.v, need_data, problem, &problem->v_descale));
  RF_TRY(check_memory(&call, need_data));
  return read_planning(context, &call, problem);
}
