/* Expert parallelism: the layer of moe.h, with its experts sharded over ranks.
 *
 * Each rank routes its own tokens. A token travels once to each rank that holds any of its experts,
 * one partial sum comes back from each, and they are added in a fixed order. No token is dropped.
 *
 * Every rank makes the same calls in the same order, also when it has no tokens. A call that is
 * refused for its arguments has not touched the peers, and does not count. Any other failure is
 * final: the handle then refuses all calls, and the calls that were queued give NaN for every token
 * that has an expert.
 *
 * A rank's first calls load kernels, and CUDA may make that wait for the kernels that wait for its
 * peers. So ranks that share a process need CUDA_MODULE_LOADING=EAGER in its environment. */
#ifndef RAFTER_PARALLEL_H
#define RAFTER_PARALLEL_H

#include "rafter/moe.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { RAFTER_MAX_RANKS = 128, RAFTER_MAX_CHUNKS = 8, RAFTER_DEFAULT_TIMEOUT_MS = 60000 };

/* Give either `communicator` or `buffers`, which chooses the transport. */
typedef struct rafter_parallel_config {
  size_t struct_size;
  /* An ncclComm_t on the context's GPU, from an NCCL that has ncclCommRevoke. A call waits on the
   * host for the ranks' token counts, so it cannot be captured. A timeout revokes the communicator,
   * which the caller still destroys. */
  void *communicator;
  /* [ranks]: each rank's symmetric buffer, as this rank addresses it, aligned to 16 bytes. A call
   * never synchronises, and can be captured. Every rank must have destroyed its last handle on
   * them before any makes a new one, and made that before any makes a call. With a context for the
   * CPU they are host memory, and calls run on the reference. */
  void *const *buffers;
  size_t buffer_size; /* Of each; at least what rafter_parallel_buffer_size gives. */
  int32_t rank;
  /* These six must be the same on all ranks, which every call checks. */
  int32_t ranks;
  int32_t experts; /* Of all ranks together; at least `ranks`. */
  int32_t top_k, hidden;
  int32_t max_tokens; /* The most that one rank brings to one call. */
  /* The parts of a call whose travel and computation overlap. Each reads the weights again, so zero
   * picks one for every 512 rows that an expert gets, up to four, and one without reserved_sms. */
  int32_t chunks;
  /* The SMs that the GEMMs leave free, and that Rafter's own transfers run on; at most half. */
  int32_t reserved_sms;
  int32_t timeout_ms; /* The longest wait for a peer. Zero is RAFTER_DEFAULT_TIMEOUT_MS. */
  int32_t reserved;   /* Zero. */
} rafter_parallel_config;

/* One rank's stream, transport and failure. It serves any number of layers of its shape, and runs
 * its calls one after another, whatever their streams. Graphs that hold its calls are the caller's
 * to keep in order. */
typedef struct rafter_parallel rafter_parallel;

/* A rank holds the experts from its own first to the next rank's, so `rank` may equal `ranks`.
 * Their numbers differ by at most one. It is -1 for arguments out of range. */
RAFTER_API int rafter_parallel_first_expert(int experts, int ranks, int rank);

/* It reads only the six shared fields and reserved_sms. */
RAFTER_API rafter_status rafter_parallel_buffer_size(const rafter_parallel_config *config,
                                                     size_t *size);

/* It may synchronise the device, but waits for no peer. The context may be destroyed afterwards;
 * the communicator or the buffers must outlive the handle. */
RAFTER_API rafter_status rafter_parallel_create(const rafter_context *context,
                                                const rafter_parallel_config *config,
                                                rafter_parallel **parallel);

/* Waits for the calls that are queued. NULL is ignored. */
RAFTER_API void rafter_parallel_destroy(rafter_parallel *parallel);

/* The failure that the handle has met so far, if any. It does not wait, so synchronise with a call
 * to learn that it succeeded; the timeout bounds that. */
RAFTER_API rafter_status rafter_parallel_status(const rafter_parallel *parallel);

/* rafter_moe and rafter_experts on this rank's tokens. `experts` holds this rank's shard. The
 * router, the routing, the ids and any shared expert are those of the whole layer. There is no
 * backward pass. */
RAFTER_API rafter_status rafter_parallel_moe(rafter_parallel *parallel, const rafter_moe_args *args,
                                             rafter_stream stream);
RAFTER_API rafter_status rafter_parallel_experts(rafter_parallel *parallel,
                                                 const rafter_experts_args *args,
                                                 rafter_stream stream);

/* Enough for any routing of any rank, and for fewer tokens. Data pointers may be NULL. */
RAFTER_API rafter_status rafter_parallel_moe_workspace_size(const rafter_parallel *parallel,
                                                            const rafter_moe_args *args,
                                                            size_t *size);
RAFTER_API rafter_status rafter_parallel_experts_workspace_size(const rafter_parallel *parallel,
                                                                const rafter_experts_args *args,
                                                                size_t *size);

#ifdef __cplusplus
}
#endif

#endif
