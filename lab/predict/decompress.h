/* The time of decompressing chunks, on the SMs or in the engine that some GPUs have. */
#pragma once

#include "lab/predict/prediction.h"

typedef enum rf_codec { RF_LZ4, RF_SNAPPY, RF_DEFLATE, RF_CODECS } rf_codec;

extern const rf_choice rf_codecs[];

typedef struct rf_decompression_shape {
  rf_codec codec;
  double output_bytes;
  double ratio;       /* Output over input; at least 1. */
  double chunk_bytes; /* Of output; zero for the advised size. */
  /* Of the link that the input arrives over, such as PCIe; zero if it is in device memory. */
  double link_bytes_per_us;
  bool on_sms; /* Even where there is an engine. */
} rf_decompression_shape;

typedef struct rf_decompression_explanation {
  double us;
  bool by_engine; /* Its rate is the vendor's "up to" figure, not a measurement. */
  double chunk_bytes, chunks;
  double output_bytes_per_us; /* That is reached. */
  /* The most output that the input's source can feed, and that the decoder and memory can make. */
  double input_ceiling_bytes_per_us, output_ceiling_bytes_per_us;
  const char *limit; /* "input", "output", or "concurrency" with too few chunks. */
  /* The chunks in flight that come within a tenth of the ceiling, and the largest size that leaves
   * so many, since larger chunks compress better. */
  double advised_chunks, advised_chunk_bytes;
} rf_decompression_explanation;

/* Fails if the chunks are longer than the engine takes. */
rafter_status rf_explain_decompression(const rf_target *target, const rf_decompression_shape *shape,
                                       rf_decompression_explanation *explanation);

/* A consumer that reads `output_bytes` once, fed plain or compressed data from the same source. */
typedef struct rf_feeding {
  double consumer_us; /* Alone, on plain data in device memory. */
  double plain_us, compressed_us;
  double gain;                         /* plain_us / compressed_us */
  double break_even_link_bytes_per_us; /* Compression pays behind a slower link. */
} rf_feeding;

rafter_status rf_explain_feeding(const rf_target *target, const rf_decompression_shape *shape,
                                 double consumer_us, rf_feeding *feeding);

/* A sparse matrix-vector product in CSR form, with FP32 values and 32-bit indices. */
double rf_spmv_matrix_bytes(double rows, double nonzeros);
rf_prediction rf_predict_spmv(const rf_target *target, double rows, double nonzeros);
