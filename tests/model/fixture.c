#include "tests/model/fixture.h"

#include <math.h>

rf_facts *test_facts;

int load_facts(void **state) { return rf_facts_load(NULL, &test_facts) == RAFTER_OK ? 0 : 1; }

int free_facts(void **state) {
  rf_facts_free(test_facts);
  return 0;
}

static rf_target target_of(const char *gpu, rf_family family) {
  rf_target target;
  assert_ok(rf_find_target(test_facts, gpu, family, &target));
  return target;
}

rf_target vendor_target(const char *gpu) { return target_of(gpu, RF_VENDOR_KERNELS); }
rf_target rafter_target(const char *gpu) { return target_of(gpu, RF_RAFTER_KERNELS); }

void check_near(double value, double expected, double share, const char *text, const char *file,
                int line) {
  if (fabs(value - expected) <= share * fabs(expected)) return;
  print_error("%s is %g, not within %g%% of %g\n", text, value, 100 * share, expected);
  _fail(file, line);
}
