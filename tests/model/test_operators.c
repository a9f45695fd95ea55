/* What each model must know of the hardware, whatever its constants are. */
#include <math.h>
#include <string.h>

#include "lab/predict/chain.h"
#include "lab/predict/decompress.h"
#include "lab/predict/stream.h"
#include "tests/model/fixture.h"

static rf_gemm_explanation gemm(rf_target target, int64_t m, int64_t n, int64_t k,
                                rf_precision precision) {
  rf_gemm_explanation e;
  assert_ok(rf_explain_gemm(&target, &(rf_gemm_shape){m, n, k, 1, precision, precision}, &e));
  return e;
}

static rf_attention_explanation attention(const char *gpu, rf_attention_shape shape) {
  const rf_target target = vendor_target(gpu);
  rf_attention_explanation e;
  assert_ok(rf_explain_attention(&target, &shape, &e));
  return e;
}

static void a_gemms_limit_moves_with_its_size(void **state) {
  for (int i = 0; i < RF_FAMILIES; i++) {
    const rf_target h100 = i ? rafter_target("h100") : vendor_target("h100");
    assert_int_equal(gemm(h100, 1, 256, 256, RF_BF16).prediction.limit, RF_BY_LATENCY);
    assert_int_equal(gemm(h100, 16, 7168, 16384, RF_BF16).prediction.limit, RF_BY_MEMORY);
    assert_int_equal(gemm(h100, 8192, 8192, 8192, RF_BF16).prediction.limit, RF_BY_TENSOR);
    /* The ridge point is 989 / 3.35 = 295 FLOPs a byte, which wide weights reach at as many tokens.
     */
    assert_near((double)gemm(h100, 1, 65536, 65536, RF_BF16).tipping_m, 295, 0.02);
    assert_int_equal(gemm(h100, 1, 128, 128, RF_BF16).tipping_m, 0);
  }
}

static void fp4_runs_at_the_16_bit_rate_on_hopper_only(void **state) {
  const rf_gemm_explanation half = gemm(vendor_target("h100"), 8192, 8192, 8192, RF_BF16);
  const rf_gemm_explanation hopper = gemm(vendor_target("h100"), 8192, 8192, 8192, RF_NVFP4);
  assert_int_equal(hopper.product, RF_BF16);
  assert_near(hopper.prediction.us, half.prediction.us, 0.15);
  assert_true(gemm(vendor_target("b200"), 8192, 8192, 8192, RF_BF16).prediction.us >
              3 * gemm(vendor_target("b200"), 8192, 8192, 8192, RF_NVFP4).prediction.us);
}

static void sm_120_has_neither_tmem_nor_pairs(void **state) {
  const rf_gemm_explanation small = gemm(vendor_target("rtx-5090"), 8192, 8192, 8192, RF_NVFP4);
  const rf_gemm_explanation large = gemm(vendor_target("b200"), 8192, 8192, 8192, RF_NVFP4);
  assert_true(small.product == RF_NVFP4 && small.tile.sms == 1 &&
              small.prediction.resource_us[RF_BY_TMEM] == 0);
  assert_true(large.tile.sms == 2 && large.prediction.resource_us[RF_BY_TMEM] > 0);
}

static void swap_ab_saves_tensor_cycles_and_only_then_time(void **state) {
  const rf_gemm_explanation h100 = gemm(vendor_target("h100"), 16, 16384, 16384, RF_BF16);
  const rf_gemm_explanation h20 = gemm(vendor_target("h20"), 16, 16384, 16384, RF_BF16);
  assert_near(h100.swap_tensor_gain, 1.6, 1e-9);
  assert_near(h20.swap_tensor_gain, 4, 1e-9);
  assert_near(h100.swap_gain, 1, 0.05);
  assert_true(h20.swap_gain > 1.4);
  assert_near(h100.tipping_instruction_n, 64, 0);
  assert_near(gemm(vendor_target("b200"), 16, 4096, 4096, RF_BF16).tipping_instruction_n, 128, 0);
}

static void rafters_refusals_are_the_librarys(void **state) {
  const rf_target a100 = rafter_target("a100"), h100 = rafter_target("h100");
  rf_prediction p;
  assert_refused(rf_predict_gemm(&a100, &(rf_gemm_shape){16, 256, 256, 1, RF_FP8, RF_FP8}, &p),
                 RAFTER_UNSUPPORTED_ARGUMENT, "fp8");
  const rf_attention_shape latent = {1, 128, 1, 576, 512, 1, 4096, .latent = true};
  assert_refused(rf_predict_attention(&h100, &latent, &p), RAFTER_UNSUPPORTED_ARGUMENT, "latent");
}

static const rf_attention_shape prefill = {4, 32, 8, 128, 128, 8192, 8192, .causal = true};

static void attentions_stages_balance_as_the_units_do(void **state) {
  static const struct {
    const char *gpu;
    double products, exponentials;
  } tiles[] = {{"h100", 2048, 1024}, {"b200", 1024, 1024}, {"b300", 1024, 512}};
  for (int i = 0; i < RF_COUNT(tiles); i++) {
    const rf_attention_explanation e = attention(tiles[i].gpu, prefill);
    const double scale = 128.0 * 128 / (e.schedules[0].tile_q * e.schedules[0].tile_k);
    const rf_attention_stage *s = e.stages;
    assert_near(scale * (s[RF_STAGE_QK].cycles + s[RF_STAGE_PV].cycles), tiles[i].products, 1e-9);
    assert_near(scale * s[RF_STAGE_SOFTMAX].cycles, tiles[i].exponentials, 1e-9);
    assert_near(s[RF_STAGE_QK].flops + s[RF_STAGE_PV].flops, e.prediction.flops, 1e-9);
    assert_near(s[RF_STAGE_QK].memory_bytes + s[RF_STAGE_PV].memory_bytes, e.prediction.bytes,
                1e-9);
    assert_true(e.schedules[0].warpgroups > 1 && e.schedules[0].stages > 1);
  }
}

static void attentions_bottleneck_moves(void **state) {
  const rf_attention_explanation b200 = attention("b200", prefill);
  assert_string_equal(b200.variants[0].name, "FP8 operands");
  assert_int_equal(b200.variants[0].limit, RF_BY_SOFTMAX);
  const rf_attention_shape decode = {64, 32, 8, 128, 128, 1, 8192, .causal = true};
  assert_int_equal(attention("h100", decode).prediction.limit, RF_BY_MEMORY);
  assert_int_equal(attention("h100", decode).schedules[0].limit, RF_BY_MEMORY);
  assert_int_equal(attention("h100", prefill).prediction.limit, RF_BY_TENSOR);
}

static void masks_and_latent_caches_save_their_share(void **state) {
  rf_attention_shape s = {1, 1, 1, 64, 64, 8, 8, .causal = true};
  assert_near(attention("h100", s).prediction.flops, 256 * 36, 1e-12);
  s.window = 4;
  assert_near(attention("h100", s).prediction.flops, 256 * (1 + 2 + 3 + 5 * 4), 1e-12);
  s = (rf_attention_shape){1, 128, 1, 576, 512, 1, 4096, .latent = true};
  assert_near(attention("h100", s).prediction.bytes, 2 * (4096 * 576 + 128 * (576 + 512)), 1e-12);
}

static void padding_costs_more_than_packing(void **state) {
  const rf_target h100 = vendor_target("h100");
  rf_moe_explanation e;
  assert_ok(rf_explain_moe(&h100, &(rf_moe_shape){1, 128, 8, 2048, 768, .weights = RF_BF16}, &e));
  assert_near(e.experts_touched, 8, 1e-9);
  assert_true(e.layouts[RF_MOE_PADDED].us > 5 * e.layouts[RF_MOE_PACKED].us);
  assert_near(e.layouts[RF_MOE_BLOCK_SPARSE].rows, 8 * 128, 1e-9);
  assert_ok(rf_explain_moe(&h100, &(rf_moe_shape){32, 128, 8, 2048, 768, .weights = RF_BF16}, &e));
  assert_near(e.experts_touched, 128 * (1 - pow(15.0 / 16, 32)), 1e-9);
  assert_ok(
      rf_explain_moe(&h100, &(rf_moe_shape){4096, 128, 8, 2048, 768, .weights = RF_BF16}, &e));
  /* The largest of 128 normal values lies 2.6 deviations out, and a deviation is 15.5 rows. */
  assert_near(e.most_rows, 256 + 2.6 * 15.5, 0.01);
  assert_true(e.layouts[RF_MOE_PADDED].rows > e.layouts[RF_MOE_PACKED].rows);
  assert_true(e.layouts[RF_MOE_BLOCK_SPARSE].us >= e.layouts[RF_MOE_PACKED].us);
}

static void streams_run_at_their_tiers_rate(void **state) {
  const rf_target h100 = vendor_target("h100");
  rf_stream_shape copy = rf_stream_shape_of(RF_STREAM_COPY, 1e9);
  assert_near(2e9 / rf_predict_stream(&h100, &copy).us, 3.04e6, 0.03);
  copy = rf_stream_shape_of(RF_STREAM_COPY, 5e6);
  const double cold_us = rf_predict_stream(&h100, &copy).us;
  copy.cached = true;
  assert_true(rf_predict_stream(&h100, &copy).us < cold_us);
  assert_true(rf_predict_stream(&h100, &copy).resource_us[RF_BY_MEMORY] == 0);
}

static void fusing_pays_only_for_a_narrow_result(void **state) {
  const rf_target b200 = vendor_target("b200"), h100 = vendor_target("h100");
  rf_chain_explanation e;
  assert_ok(rf_explain_chain(&b200, &(rf_chain_shape){65536, 128, 2048, 128, RF_BF16}, &e));
  assert_string_equal(e.home, "tmem");
  assert_true(e.gain > 1.3 && e.passes == 1);
  assert_near(e.separate.bytes - e.fused.bytes, 4.0 * 65536 * 2048, 1e-12);
  assert_ok(rf_explain_chain(&h100, &(rf_chain_shape){8192, 4096, 4096, 4096, RF_BF16}, &e));
  assert_string_equal(e.home, "registers");
  assert_true(e.gain < 0.5 && e.passes > 1);
}

static void decompression_meets_each_of_its_ceilings(void **state) {
  const rf_target h100 = vendor_target("h100"), b200 = vendor_target("b200");
  rf_decompression_shape shape = {.codec = RF_LZ4, .output_bytes = 4e9, .ratio = 2};
  rf_decompression_explanation e;
  assert_ok(rf_explain_decompression(&b200, &shape, &e));
  assert_true(e.by_engine && strcmp(e.limit, "output") == 0);
  assert_near(e.output_bytes_per_us, 600e3, 0.01);
  shape.link_bytes_per_us = 50e3;
  assert_ok(rf_explain_decompression(&b200, &shape, &e));
  assert_string_equal(e.limit, "input");
  assert_near(e.output_bytes_per_us, 100e3, 0.01);
  shape.chunk_bytes = 64e6;
  assert_refused(rf_explain_decompression(&b200, &shape, &e), RAFTER_UNSUPPORTED_ARGUMENT,
                 "at most");
  assert_ok(rf_explain_decompression(&h100, &shape, &e));
  assert_true(!e.by_engine && strcmp(e.limit, "concurrency") == 0);
}

static void compressed_data_pays_only_behind_a_slow_link(void **state) {
  const rf_target b200 = vendor_target("b200");
  rf_decompression_shape shape = {
      .codec = RF_SNAPPY, .output_bytes = rf_spmv_matrix_bytes(1e7, 5e8), .ratio = 3};
  const double consumer_us = rf_predict_spmv(&b200, 1e7, 5e8).us;
  rf_feeding feeding;
  assert_ok(rf_explain_feeding(&b200, &shape, consumer_us, &feeding));
  assert_true(feeding.gain < 0.2);
  shape.link_bytes_per_us = feeding.break_even_link_bytes_per_us;
  assert_ok(rf_explain_feeding(&b200, &shape, consumer_us, &feeding));
  assert_near(feeding.gain, 1, 0.01);
  shape.link_bytes_per_us = 50e3;
  assert_ok(rf_explain_feeding(&b200, &shape, consumer_us, &feeding));
  assert_near(feeding.gain, 3, 0.01);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_gemms_limit_moves_with_its_size),
      cmocka_unit_test(fp4_runs_at_the_16_bit_rate_on_hopper_only),
      cmocka_unit_test(sm_120_has_neither_tmem_nor_pairs),
      cmocka_unit_test(swap_ab_saves_tensor_cycles_and_only_then_time),
      cmocka_unit_test(rafters_refusals_are_the_librarys),
      cmocka_unit_test(attentions_stages_balance_as_the_units_do),
      cmocka_unit_test(attentions_bottleneck_moves),
      cmocka_unit_test(masks_and_latent_caches_save_their_share),
      cmocka_unit_test(padding_costs_more_than_packing),
      cmocka_unit_test(streams_run_at_their_tiers_rate),
      cmocka_unit_test(fusing_pays_only_for_a_narrow_result),
      cmocka_unit_test(decompression_meets_each_of_its_ceilings),
      cmocka_unit_test(compressed_data_pays_only_behind_a_slow_link),
  };
  return cmocka_run_group_tests(tests, load_facts, free_facts);
}
