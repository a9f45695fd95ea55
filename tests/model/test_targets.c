/* GPUs by name, their instructions, and what holds for every prediction on every one. */
#include <math.h>
#include <string.h>

#include "lab/data/random.h"
#include "tests/model/fixture.h"

static void devices_are_found_by_the_names_that_they_give(void **state) {
  static const char *const names[][2] = {
      {"NVIDIA H100 80GB HBM3", "h100"},
      {"NVIDIA H100 PCIe", "h100-pcie"},
      {"NVIDIA H200", "h200"},
      {"NVIDIA H20", "h20"},
      {"NVIDIA A100-SXM4-80GB", "a100"},
      {"NVIDIA B300 SXM6 AC", "b300"},
      {"NVIDIA GB200", "gb200"},
      {"NVIDIA GeForce RTX 5090", "rtx-5090"},
      {"NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"},
      {"NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-server"},
      {"GB200 NVL72", "gb200"},
  };
  for (int i = 0; i < RF_COUNT(names); i++)
    assert_string_equal(vendor_target(names[i][0]).sheet->name, names[i][1]);
}

static void a_related_product_does_not_pass_for_the_tables(void **state) {
  static const char *const names[] = {"NVIDIA H100 NVL",
                                      "NVIDIA A100-SXM4-40GB",
                                      "NVIDIA A100 80GB PCIe",
                                      "NVIDIA GeForce RTX 5090 Laptop GPU",
                                      "NVIDIA GH200 480GB",
                                      "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
                                      "h1000"};
  rf_target target;
  for (int i = 0; i < RF_COUNT(names); i++)
    assert_refused(rf_find_target(test_facts, names[i], RF_VENDOR_KERNELS, &target),
                   RAFTER_INVALID_ARGUMENT, "no known GPU");
}

static void missing_facts_are_named(void **state) {
  const rf_target gb300 = vendor_target("gb300");
  assert_non_null(strstr(gb300.assumed.text, "sms"));
  assert_near(rf_peak_flops_per_us(&gb300, RF_BF16), 2500e6, 1e-9);
  assert_string_equal(vendor_target("h100").assumed.text, "");
}

static void instructions_cost_what_was_measured(void **state) {
  static const int widths[] = {8, 16, 32, 64, 128, 256};
  static const double from_shared[] = {18, 20, 24, 32, 64, 128},
                      from_registers[] = {13, 13, 16, 32, 64, 128};
  const rf_target h100 = vendor_target("h100"), b200 = vendor_target("b200");
  for (int i = 0; i < RF_COUNT(widths); i++) {
    assert_near(rf_mma_cycles(&h100, RF_BF16, 64, widths[i], 1, true), from_shared[i], 1e-9);
    assert_near(rf_mma_cycles(&h100, RF_FP8, 64, widths[i], 1, false), from_registers[i], 1e-9);
  }
  assert_near(rf_mma_cycles(&b200, RF_BF16, 256, 256, 2, true), 128.7, 0.01);
  assert_near(rf_mma_cycles(&b200, RF_BF16, 128, 64, 1, true), 48.6, 0.02);
  assert_near(rf_mma_cycles(&b200, RF_NVFP4, 128, 64, 1, false), 32.5, 0.02);
}

static void no_model_has_more_than_ten_constants(void **state) {
  for (rf_family family = 0; family < RF_FAMILIES; family++)
    for (rf_model model = 0; model < RF_FITTED_MODELS; model++) {
      int count = 0;
      for (const rf_constant *c = rf_constants_of(model, family); c->name; c++, count++)
        assert_true(c->low > 0 && c->low <= c->assumed && c->assumed <= c->high && c->meaning[0]);
      assert_true(count <= RF_MOST_CONSTANTS);
    }
}

static void only_measured_architectures_count_as_fitted(void **state) {
  assert_true(vendor_target("b300").constants[RF_GEMM_MODEL].fitted);
  assert_true(rafter_target("h200").constants[RF_MOE_MODEL].fitted);
  assert_false(vendor_target("rtx-5090").constants[RF_GEMM_MODEL].fitted);
  assert_false(rafter_target("b200").constants[RF_GEMM_MODEL].fitted);
}

/* Spread evenly in its logarithm, and often at an end of the range. */
static int64_t draw(rf_random *random, int64_t most) {
  const int64_t kind = rf_random_between(random, 0, 9);
  if (kind < 2) return kind ? 1 : most;
  const int64_t size =
      (int64_t)pow((double)most, (double)rf_random_between(random, 0, 1000) / 1000);
  return kind < 7 ? rf_min(rf_round_up(size, 32), most) : size;
}

static rf_shape draw_shape(rf_random *r, rf_model op, bool huge) {
  const int64_t longest = huge ? (1 << 30) - 1 : 1 << 14, widest = huge ? 1 << 20 : 1 << 13;
  const rf_precision precision = rf_random_between(r, RF_BF16, RF_MXFP4);
  const bool mixed = rf_random_between(r, 0, 1);
  rf_shape s = {.op = op};
  if (op == RF_GEMM_MODEL) {
    const int64_t most = huge ? INT32_MAX : 1 << 14;
    s.gemm = (rf_gemm_shape){draw(r, most),
                             draw(r, most),
                             draw(r, most),
                             draw(r, huge ? most : 4),
                             mixed && precision != RF_FP16 ? RF_BF16 : precision,
                             precision};
  } else if (op == RF_ATTENTION_MODEL) {
    rf_attention_shape *a = &s.attention;
    *a = (rf_attention_shape){.batch = draw(r, huge ? longest : 64),
                              .kv_heads = draw(r, huge ? 256 : 8),
                              .head_dim = draw(r, huge ? 4096 : 256),
                              .q_len = draw(r, longest),
                              .kv_len = draw(r, longest),
                              .causal = rf_random_between(r, 0, 1)};
    a->heads = a->kv_heads * draw(r, huge ? 256 : 16);
    a->window = rf_random_between(r, 0, 2) ? 0 : draw(r, longest);
    a->cache = precision == RF_FP8 ? RF_FP8 : RF_BF16;
    a->queries = mixed ? RF_BF16 : a->cache;
  } else {
    s.moe = (rf_moe_shape){.tokens = draw(r, longest),
                           .experts = draw(r, huge ? 1 << 16 : 256),
                           .hidden = draw(r, widest),
                           .intermediate = draw(r, widest),
                           .shared = mixed ? draw(r, widest) : 0,
                           .weights = precision};
    s.moe.top_k = draw(r, s.moe.experts);
  }
  return s;
}

static void assert_explained(const rf_target *target, const rf_shape *s, double us) {
  rf_gemm_explanation gemm;
  rf_attention_explanation attention;
  rf_moe_explanation moe;
  if (s->op == RF_GEMM_MODEL) {
    assert_ok(rf_explain_gemm(target, &s->gemm, &gemm));
    assert_true(gemm.prediction.us == us && gemm.plan[0] && gemm.swap_tensor_gain > 0);
    assert_true(gemm.tile_efficiency <= 1 + 1e-9 && gemm.wave_efficiency <= 1 + 1e-9);
  } else if (s->op == RF_ATTENTION_MODEL) {
    assert_ok(rf_explain_attention(target, &s->attention, &attention));
    assert_true(attention.prediction.us == us && isfinite(attention.schedules[0].cycles));
  } else {
    assert_ok(rf_explain_moe(target, &s->moe, &moe));
    assert_near(moe.routing_us + moe.gate_up_us + moe.down_us + moe.shared_us + moe.combine_us, us,
                1e-9);
  }
}

/* Returns whether the family has a kernel. */
static bool assert_sane(const rf_target *target, const rf_shape *s) {
  rf_prediction p;
  if (rf_predict_shape(target, s, &p) != RAFTER_OK) {
    assert_int_equal(target->family, RF_RAFTER_KERNELS);
    return false;
  }
  /* Only operands that stay in L2 can beat the roofline. */
  const bool beats_roofline =
      p.us < 0.999 * p.roofline_us && p.bytes > (double)target->gpu.l2_bytes;
  if (!isfinite(p.us) || p.us < 0.5 || beats_roofline)
    fail_msg("%s %s %s on %s takes %g us, with a roofline of %g",
             rf_choice_name(rf_families, target->family), rf_describe_sizes(s).text,
             rf_describe_precisions(s).text, target->gpu.name, p.us, p.roofline_us);
  for (int i = 0; i < RF_RESOURCES; i++)
    assert_true(p.resource_us[i] >= 0 && p.resource_us[i] <= p.resource_us[p.limit]);
  assert_true(p.resource_us[p.limit] <= p.us * (1 + 1e-9));
  assert_explained(target, s, p.us);
  return true;
}

static void every_gpu_prices_every_size(void **state) {
  rf_random random = {.seed = 1};
  for (int i = 0; i < test_facts->count * RF_FAMILIES; i++) {
    rf_target target;
    if (test_facts->sheets[i / RF_FAMILIES].gpu) continue;
    assert_ok(rf_make_target(&test_facts->sheets[i / RF_FAMILIES], i % RF_FAMILIES, &target));
    for (rf_model op = 0; op < RF_MODELS; op++) {
      int priced = 0;
      for (int j = 0; j < 200; j++) {
        const rf_shape shape = draw_shape(&random, op, j % 2);
        priced += assert_sane(&target, &shape);
      }
      assert_true(priced > 10);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(devices_are_found_by_the_names_that_they_give),
      cmocka_unit_test(a_related_product_does_not_pass_for_the_tables),
      cmocka_unit_test(missing_facts_are_named),
      cmocka_unit_test(instructions_cost_what_was_measured),
      cmocka_unit_test(no_model_has_more_than_ten_constants),
      cmocka_unit_test(only_measured_architectures_count_as_fitted),
      cmocka_unit_test(every_gpu_prices_every_size),
  };
  return cmocka_run_group_tests(tests, load_facts, free_facts);
}
