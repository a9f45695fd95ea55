/* Making and destroying a handle, and its failure. */
#include "parallel/handle.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/tensor.h"
#include "moe/reader.h"
#include "parallel/nccl.h"

static rafter_status read_config(const rafter_parallel_config *given,
                                 rafter_parallel_config *config, rf_partition *partition) {
  RF_TRY(rf_read_struct("config", given, RF_SIZE_THROUGH(rafter_parallel_config, reserved), config,
                        sizeof *config));
  if (config->reserved) return RF_INVALID("reserved is %d; it must be 0", config->reserved);
  return rf_read_partition(config, partition);
}

rafter_status rafter_parallel_buffer_size(const rafter_parallel_config *config, size_t *size) {
  rafter_parallel_config copy;
  rf_partition partition;
  RF_TRY(read_config(config, &copy, &partition));
  if (!size) return RF_INVALID("size is NULL; it must point to where the result goes");
  *size = (size_t)rf_buffer_bytes(&partition);
  return RAFTER_OK;
}

static rafter_status check_buffers(const rafter_parallel_config *config, const rf_partition *p) {
  const size_t needed = (size_t)rf_buffer_bytes(p);
  if (config->buffer_size < needed)
    return RF_INVALID("buffer_size is %zu; it must be at least %zu", config->buffer_size, needed);
  for (int rank = 0; rank < p->ranks; rank++) {
    const uintptr_t start = (uintptr_t)config->buffers[rank];
    if (!start || start % 16)
      return RF_INVALID("buffers[%d] is %p; it must be an address that is a multiple of 16", rank,
                        config->buffers[rank]);
    for (int other = 0; other < rank; other++) {
      const uintptr_t other_start = (uintptr_t)config->buffers[other];
      if (start < other_start + needed && other_start < start + needed)
        return RF_INVALID("buffers[%d] overlaps buffers[%d]; each rank needs its own", rank, other);
    }
  }
  return RAFTER_OK;
}

static rafter_status check_transport(const rafter_context *context,
                                     const rafter_parallel_config *config, const rf_partition *p) {
  if (!config->communicator == !config->buffers)
    return RF_INVALID("communicator and buffers are both %s; give one of the two",
                      config->buffers ? "given" : "NULL");
  if (config->buffers) return check_buffers(config, p);
  if (context->device.type == RAFTER_DEVICE_CPU)
    return RF_INVALID("communicator is given, but the context is for the CPU; give buffers");
  return rf_nccl_check(config->communicator, p->rank, p->ranks, context->device.index);
}

void rf_reserve_sms(rf_gpu *gpu, int reserved) {
  gpu->sm_count -= reserved;
  for (int size = 1; size <= RF_MAX_CLUSTER; size++)
    gpu->resident_clusters[size] =
        (int)rf_max(0, gpu->resident_clusters[size] - rf_ceil_div(reserved, size));
}

static rafter_status open_on_host(rafter_parallel *parallel, const rf_rank_state *initial) {
  parallel->state = malloc(sizeof *parallel->state);
  parallel->board = calloc(1, sizeof *parallel->board);
  if (!parallel->state || !parallel->board)
    return RF_FAIL(RAFTER_OUT_OF_MEMORY, "no memory for a rank's state");
  *parallel->state = *initial;
  *(rf_mailbox *)parallel->buffer = (rf_mailbox){0};
  return RAFTER_OK;
}

static rafter_status open_on_gpu(rafter_parallel *parallel, const rf_rank_state *initial) {
  int previous = 0;
  RF_TRY(rf_gpu_enter(parallel->context.device.index, &previous));
  const rafter_status status = RF_WITH_CUDA(rf_streams_open(
      initial, parallel->buffer, &parallel->streams, &parallel->state, &parallel->board));
  rf_gpu_leave(parallel->context.device.index, previous);
  if (status != RAFTER_OK || !parallel->communicator) return status;
  return rf_watchdog_start(&parallel->watchdog, parallel->communicator, parallel->board,
                           parallel->timeout_ms);
}

static rafter_status open_rank(rafter_parallel *parallel, const rafter_parallel_config *config) {
  rf_rank_state initial = {0};
  for (int slot = 0; slot < RAFTER_MAX_TOP_K; slot++) initial.trust[slot] = 1;
  for (int rank = 0; rank < config->ranks && config->buffers; rank++)
    initial.buffers[rank] = config->buffers[rank];
  if (config->communicator) return open_on_gpu(parallel, &initial);
  parallel->buffer = config->buffers[config->rank];
  return (rf_on_host(parallel) ? open_on_host : open_on_gpu)(parallel, &initial);
}

rafter_status rafter_parallel_create(const rafter_context *context,
                                     const rafter_parallel_config *config,
                                     rafter_parallel **parallel) {
  if (!parallel) return RF_INVALID("parallel is NULL; pass the address of a pointer");
  *parallel = NULL;
  if (!context) return RF_INVALID("context is NULL; make one with rafter_context_create");
  rafter_parallel_config c;
  rf_partition partition;
  RF_TRY(read_config(config, &c, &partition));
  const bool on_host = context->device.type == RAFTER_DEVICE_CPU;
  RF_TRY(rf_check_range("rank", c.rank, 0, c.ranks - 1));
  RF_TRY(rf_check_range("reserved_sms", c.reserved_sms, 0,
                        on_host ? INT32_MAX : context->gpu.sm_count / 2));
  RF_TRY(rf_check_range("timeout_ms", c.timeout_ms, 0, INT32_MAX));
  RF_TRY(check_transport(context, &c, &partition));

  rafter_parallel *made = malloc(sizeof *made);
  if (!made) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "no memory for a handle");
  *made =
      (rafter_parallel){.context = *context,
                        .partition = partition,
                        .reserved_sms = on_host ? 0 : c.reserved_sms,
                        .timeout_ms = c.timeout_ms ? c.timeout_ms : RAFTER_DEFAULT_TIMEOUT_MS,
                        .transport = c.communicator ? &rf_nccl_transport : &rf_symmetric_transport,
                        .communicator = c.communicator,
                        .calling = PTHREAD_MUTEX_INITIALIZER};
  rf_reserve_sms(&made->context.gpu, made->reserved_sms);
  const rafter_status status = open_rank(made, &c);
  if (status == RAFTER_OK)
    *parallel = made;
  else
    rafter_parallel_destroy(made);
  return status;
}

static void close_on_gpu(rafter_parallel *parallel) {
#if RAFTER_WITH_CUDA
  int previous = 0;
  const bool entered = rf_gpu_enter(parallel->context.device.index, &previous) == RAFTER_OK;
  rf_streams_drain(&parallel->streams); /* The watchdog bounds this. */
  rf_watchdog_stop(&parallel->watchdog);
  rf_streams_close(&parallel->streams, parallel->state, parallel->board);
  if (entered) rf_gpu_leave(parallel->context.device.index, previous);
#else
  (void)parallel;
#endif
}

void rafter_parallel_destroy(rafter_parallel *parallel) {
  if (!parallel) return;
  if (rf_on_host(parallel)) {
    free(parallel->state);
    free(parallel->board);
  } else {
    close_on_gpu(parallel);
  }
  pthread_mutex_destroy(&parallel->calling);
  free(parallel);
}

static const char *const term_names[RF_TERMS] = {
    [RF_TERM_PROTOCOL] = "the version of Rafter's protocol",
    [RF_TERM_RANKS] = "ranks",
    [RF_TERM_EXPERTS] = "experts",
    [RF_TERM_TOP_K] = "top_k",
    [RF_TERM_HIDDEN] = "hidden",
    [RF_TERM_MAX_TOKENS] = "max_tokens",
    [RF_TERM_CHUNKS] = "chunks",
    [RF_TERM_DTYPE] = "the dtype of x",
    [RF_TERM_INTERMEDIATE] = "the experts' intermediate size",
    [RF_TERM_ACTIVATION] = "the activation",
    [RF_TERM_WEIGHT_ON_INPUT] = "RAFTER_MOE_WEIGHT_ON_INPUT",
};

static const char *const activation_names[] = {
    [RF_ACTIVATION_RELU2] = "relu2",
    [RF_ACTIVATION_SWIGLU] = "swiglu",
    [RF_ACTIVATION_GEGLU] = "geglu",
    [RF_ACTIVATION_CLAMPED_SWIGLU] = "clamped_swiglu",
};

static rf_text term_text(int term, int value) {
  rf_text text;
  if (term == RF_TERM_DTYPE)
    snprintf(text.text, sizeof text.text, "%s", rafter_dtype_name((rafter_dtype)value));
  else if (term == RF_TERM_ACTIVATION && value > 0 && value < RF_COUNT(activation_names))
    snprintf(text.text, sizeof text.text, "%s", activation_names[value]);
  else
    snprintf(text.text, sizeof text.text, "%d", value);
  return text;
}

rafter_status rf_explain_fault(const rafter_parallel *parallel, const rf_fault *fault) {
  const int rank = parallel->partition.rank;
  switch (__atomic_load_n(&fault->kind, __ATOMIC_ACQUIRE)) {
  case RF_NO_FAULT: return RAFTER_OK;
  case RF_FAULT_DISAGREEMENT:
    return RF_FAIL(RAFTER_PEER_ERROR, "%s is %s on rank %d, but %s on rank %d; ranks must agree",
                   term_names[fault->term], term_text(fault->term, fault->ours).text, rank,
                   term_text(fault->term, fault->theirs).text, fault->peer);
  case RF_FAULT_SILENCE:
    return RF_FAIL(RAFTER_PEER_ERROR,
                   "rank %d waited %d ms for rank %d, which has died, failed or missed a call; if "
                   "it is only slow, raise the timeout",
                   rank, parallel->timeout_ms, fault->peer);
  default:
    return RF_FAIL(RAFTER_PEER_ERROR, "rank %d gave the call up after its timeout", fault->peer);
  }
}

rafter_status rafter_parallel_status(const rafter_parallel *parallel) {
  if (!parallel) return RF_INVALID("parallel is NULL; make one with rafter_parallel_create");
  const rafter_status broken = __atomic_load_n(&parallel->broken, __ATOMIC_ACQUIRE);
  if (broken != RAFTER_OK) return RF_FAIL(broken, "%s", parallel->reason);
  if (__atomic_load_n(&parallel->board->interrupted, __ATOMIC_ACQUIRE))
    return RF_FAIL(RAFTER_PEER_ERROR,
                   "rank %d waited %d ms for a peer that has died, failed or missed a call, and "
                   "revoked the communicator; if it is only slow, raise the timeout",
                   parallel->partition.rank, parallel->timeout_ms);
  return rf_explain_fault(parallel, &parallel->board->fault);
}

rafter_status rf_break(rafter_parallel *parallel, rafter_status status) {
  RF_TRY(rafter_parallel_status(parallel));
  snprintf(parallel->reason, sizeof parallel->reason, "%s", rafter_last_error());
  __atomic_store_n(&parallel->broken, status, __ATOMIC_RELEASE);
  return status;
}
