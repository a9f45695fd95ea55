#include "lab/predict/decompress.h"

#include <math.h>

#include "lab/predict/stream.h"

/* nvCOMP gives each chunk to a warp or a few, which decode it from start to end. */
enum { INPUT_CYCLES, MATCH_CYCLES, CHUNKS_PER_SM, CODEC_CONSTANTS };
enum { LATENCY = RF_CODECS * CODEC_CONSTANTS };

#define CODEC_CONSTANTS_OF(codec, input, match, chunks)                                            \
  {codec "_input_cycles", input, 0.1, 1000, "A lone decoder's, for each byte of input"},           \
      {codec "_match_cycles", match, 0.1, 1000,                                                    \
       "And for each byte that the output has beyond those"},                                      \
      {codec "_chunks_per_sm", chunks, 1, 64, "The decoders that fill an SM"}

/* Other architectures are assumed to be like Hopper. */
const rf_constant rf_decompression_constants[] = {
    CODEC_CONSTANTS_OF("lz4", 8, 36, 15),
    CODEC_CONSTANTS_OF("snappy", 6.5, 4.4, 7.5),
    CODEC_CONSTANTS_OF("deflate", 184, 6, 9),
    {"latency_us", 18, 0.5, 100, "The launches of one call"},
    {0},
};

/* Smaller chunks lose much of their ratio, and larger ones gain little. */
#define LEAST_CHUNK_BYTES 16384.0
#define MOST_CHUNK_BYTES 262144.0
/* Decoders in flight, as a multiple of those that fill an SM, that reach 90% of the ceiling. */
#define ADVISED_FILL 2.1
/* Nobody has published how many buffers keep the engine busy; this assumes a few dozen. */
#define ENGINE_CHUNKS 32.0

const rf_choice rf_codecs[] = {
    {"lz4", RF_LZ4}, {"snappy", RF_SNAPPY}, {"deflate", RF_DEFLATE}, {0}};

/* Decoders that work side by side. */
typedef struct decoders {
  double count, bytes_per_us; /* The rate is of one that runs alone. */
} decoders;

static decoders count_decoders(const rf_target *target, const rf_decompression_shape *shape,
                               bool by_engine) {
  if (by_engine)
    return (decoders){ENGINE_CHUNKS,
                      rf_figure(target->sheet, RF_DECOMPRESS_PEAK) * 1e-6 / ENGINE_CHUNKS};
  const double *c =
      &target->constants[RF_DECOMPRESSION_MODEL].values[(size_t)shape->codec * CODEC_CONSTANTS];
  const double cycles = c[INPUT_CYCLES] / shape->ratio + c[MATCH_CYCLES] * (1 - 1 / shape->ratio);
  return (decoders){c[CHUNKS_PER_SM] * target->gpu.sm_count, target->gpu.clock_hz * 1e-6 / cycles};
}

static double source_bytes_per_us(const rf_target *target, const rf_decompression_shape *shape) {
  const double memory = rf_stream_bytes_per_us(target);
  return shape->link_bytes_per_us > 0 ? fmin(shape->link_bytes_per_us, memory) : memory;
}

rafter_status rf_explain_decompression(const rf_target *target, const rf_decompression_shape *shape,
                                       rf_decompression_explanation *explanation) {
  rf_decompression_explanation *e = explanation;
  *e = (rf_decompression_explanation){
      .by_engine = !shape->on_sms && rf_figure(target->sheet, RF_DECOMPRESS_PEAK) > 0};
  const double longest = rf_figure(target->sheet, RF_DECOMPRESS_LENGTH);
  if (e->by_engine && shape->chunk_bytes > longest)
    return RF_UNSUPPORTED("a chunk has %.0f bytes, and the engine of %s takes at most %.0f; use "
                          "smaller chunks, or the SMs",
                          shape->chunk_bytes, target->sheet->name, longest);
  const decoders d = count_decoders(target, shape, e->by_engine);
  e->advised_chunks = ceil(ADVISED_FILL * d.count);
  const double filling_bytes = exp2(floor(log2(shape->output_bytes / e->advised_chunks)));
  e->advised_chunk_bytes = fmin(fmax(filling_bytes, LEAST_CHUNK_BYTES), MOST_CHUNK_BYTES);
  e->chunk_bytes = fmin(shape->chunk_bytes > 0 ? shape->chunk_bytes : e->advised_chunk_bytes,
                        shape->output_bytes);
  e->chunks = ceil(shape->output_bytes / e->chunk_bytes);

  e->input_ceiling_bytes_per_us = source_bytes_per_us(target, shape) * shape->ratio;
  e->output_ceiling_bytes_per_us =
      fmin(d.count * d.bytes_per_us, rf_stream_bytes_per_us(target) / (1 + 1 / shape->ratio));
  const double chunk_us = e->chunk_bytes / d.bytes_per_us;
  const double input_us = shape->output_bytes / e->input_ceiling_bytes_per_us;
  const double output_us = shape->output_bytes / e->output_ceiling_bytes_per_us;
  /* Decoders on one SM slow each other well before they fill it. */
  e->us = target->constants[RF_DECOMPRESSION_MODEL].values[LATENCY] +
          fmax(hypot(chunk_us, output_us), input_us);
  e->output_bytes_per_us = shape->output_bytes / e->us;
  e->limit = input_us > fmax(chunk_us, output_us) ? "input"
             : chunk_us > output_us               ? "concurrency"
                                                  : "output";
  return RAFTER_OK;
}

rafter_status rf_explain_feeding(const rf_target *target, const rf_decompression_shape *shape,
                                 double consumer_us, rf_feeding *feeding) {
  rf_decompression_shape local = *shape;
  rf_decompression_explanation from_source, from_memory;
  local.link_bytes_per_us = 0;
  RF_TRY(rf_explain_decompression(target, shape, &from_source));
  RF_TRY(rf_explain_decompression(target, &local, &from_memory));
  /* A link and an engine work beside the consumer; decoders on the SMs take turns with it. */
  const double device_us = from_memory.by_engine ? rf_overlapped(from_memory.us, consumer_us)
                                                 : from_memory.us + consumer_us;
  const double link_us =
      shape->link_bytes_per_us > 0 ? shape->output_bytes / shape->link_bytes_per_us : 0;
  *feeding = (rf_feeding){.consumer_us = consumer_us,
                          .plain_us = fmax(link_us, consumer_us),
                          .compressed_us = fmax(from_source.us, device_us),
                          .break_even_link_bytes_per_us = shape->output_bytes / device_us};
  feeding->gain = feeding->plain_us / feeding->compressed_us;
  return RAFTER_OK;
}

double rf_spmv_matrix_bytes(double rows, double nonzeros) { return 8 * nonzeros + 4 * (rows + 1); }

/* The matrix is square, and the vector's elements are read once from memory and then from L2. */
rf_prediction rf_predict_spmv(const rf_target *target, double rows, double nonzeros) {
  const rf_stream_shape shape = {.read_bytes = rf_spmv_matrix_bytes(rows, nonzeros) + 4 * rows,
                                 .written_bytes = 4 * rows,
                                 .flops = 2 * nonzeros};
  return rf_predict_stream(target, &shape);
}
