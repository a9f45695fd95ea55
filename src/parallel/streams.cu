#include <string.h>

#include "device/launch.cuh"
#include "parallel/streams.h"

namespace {

__global__ void separator_kernel() {}

cudaEvent_t event_of(const rf_streams *streams, rf_event event) {
  return static_cast<cudaEvent_t>(streams->events[event]);
}

} // namespace

rafter_status rf_streams_open(const rf_rank_state *initial, void *mailbox, rf_streams *streams,
                              rf_rank_state **state, rf_board **board) {
  int least = 0, greatest = 0;
  cudaStream_t stream = nullptr;
  RF_TRY_CUDA(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
  RF_TRY_CUDA(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
              "making a stream");
  streams->transfers = stream;
  for (void *&event : streams->events) {
    cudaEvent_t made = nullptr;
    RF_TRY_CUDA(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "making an event");
    event = made;
  }
  RF_TRY_CUDA(cudaHostAlloc(board, sizeof **board, cudaHostAllocMapped), "pinning a rank's board");
  memset(*board, 0, sizeof **board);
  RF_TRY_CUDA(cudaMalloc(state, sizeof **state), "allocating a rank's state");
  RF_TRY_CUDA(cudaMemcpyAsync(*state, initial, sizeof *initial, cudaMemcpyHostToDevice, stream),
              "copying a rank's state");
  if (mailbox) {
    // The buffer's allocator may still be filling it, on a stream of its own.
    RF_TRY_CUDA(cudaDeviceSynchronize(), "waiting for this rank's buffer");
    RF_TRY_CUDA(cudaMemsetAsync(mailbox, 0, sizeof(rf_mailbox), stream),
                "clearing this rank's buffer");
  }
  return rf_cuda_status(cudaStreamSynchronize(stream), "setting a rank up");
}

void rf_streams_drain(const rf_streams *streams) {
  if (streams->events[RF_EVENT_FINISHED])
    (void)cudaEventSynchronize(event_of(streams, RF_EVENT_FINISHED));
  if (streams->transfers) (void)cudaStreamSynchronize((cudaStream_t)streams->transfers);
}

void rf_streams_close(const rf_streams *streams, rf_rank_state *state, rf_board *board) {
  (void)cudaFree(state); // It waits for replays of graphs too.
  (void)cudaFreeHost(board);
  for (void *event : streams->events)
    if (event) (void)cudaEventDestroy(static_cast<cudaEvent_t>(event));
  if (streams->transfers) (void)cudaStreamDestroy((cudaStream_t)streams->transfers);
  (void)cudaGetLastError();
}

rafter_status rf_record(const rf_streams *streams, rf_event event, rafter_stream stream) {
  return rf_cuda_status(cudaEventRecord(event_of(streams, event), (cudaStream_t)stream),
                        "recording an event");
}

rafter_status rf_follow(const rf_streams *streams, rf_event event, rafter_stream stream) {
  return rf_cuda_status(cudaStreamWaitEvent((cudaStream_t)stream, event_of(streams, event)),
                        "ordering two streams");
}

rafter_status rf_is_capturing(rafter_stream stream, bool *capturing) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  RF_TRY_CUDA(cudaStreamIsCapturing((cudaStream_t)stream, &status), "examining the stream");
  *capturing = status != cudaStreamCaptureStatusNone;
  return RAFTER_OK;
}

rafter_status rf_is_idle(rafter_stream stream, bool *idle) {
  const cudaError_t error = cudaStreamQuery((cudaStream_t)stream);
  *idle = error == cudaSuccess;
  return error == cudaErrorNotReady ? RAFTER_OK : rf_cuda_status(error, "waiting for token counts");
}

rafter_status rf_queue_fetch(void *to, const void *from, size_t size, rafter_stream stream) {
  return rf_cuda_status(
      cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToHost, (cudaStream_t)stream),
      "fetching token counts");
}

rafter_status rf_queue_separator(rafter_stream stream) {
  return rf::launch<separator_kernel>("separating kernels", {dim3(1), 1}, stream);
}
