#include <string.h>

#include "cli/command.h"
#include "lab/report/environment.h"

static const struct {
  const char *name, *summary;
  cli_exit (*run)(int count, char **arguments);
} commands[] = {
    {"check", "compare every kernel that this machine can run with the reference", cli_check},
    {"bench", "time an operator: `bench gemm`, `bench attention` or `bench moe`", cli_bench},
    {"facts", "list hardware figures with their sources", cli_facts},
    {"roofline", "show peaks, their factors, and ridge points", cli_roofline},
    {"probe", "measure the tensor cores, memory and overheads of this GPU", cli_probe},
    {"predict", "say how long an operator or a model should take on any GPU, and why", cli_predict},
    {"report", "write facts, measurements and predictions as one HTML page", cli_report},
    {"record", "time the kernels on seeded shapes, for fit and validate", cli_record},
    {"fit", "fit the models' constants to measured times", cli_fit},
    {"validate", "compare predictions with measured times", cli_validate},
};

static cli_exit print_overview(void) {
  printf("Usage: rafter COMMAND [OPTIONS]\n\nChecks and times Rafter's tensor-core "
         "operators.\n\nCommands:\n");
  for (int i = 0; i < RF_COUNT(commands); i++)
    printf("  %-10s%s\n", commands[i].name, commands[i].summary);
  printf(
      "\n`rafter COMMAND --help` lists a command's options, and `rafter --version` names this "
      "build.\n"
      "The exit code is 0 for success, 1 for a failed check or run, and 2 for bad usage or input.\n"
      "\nExamples:\n  rafter check\n  rafter bench gemm --m 1,16 --n 4096 --k 4096\n");
  return CLI_SUCCESS;
}

static cli_exit run(int count, char **arguments) {
  if (count == 0 || cli_wants_help(1, arguments) || strcmp(arguments[0], "help") == 0)
    return print_overview();
  if (strcmp(arguments[0], "--version") == 0) {
    printf("rafter %s (commit %s, %s)\n", rafter_version(), rf_commit,
           RAFTER_WITH_CUDA ? "with CUDA" : "CPU only");
    return CLI_SUCCESS;
  }
  rf_name_list names = {""};
  for (int i = 0; i < RF_COUNT(commands); i++) {
    if (strcmp(arguments[0], commands[i].name) == 0)
      return commands[i].run(count - 1, arguments + 1);
    rf_list_name(&names, commands[i].name);
  }
  return cli_fail(
      RF_INVALID("\"%.80s\" is not a command; it must be one of %s", arguments[0], names.text));
}

int main(int argc, char **argv) { return (int)run(argc - 1, argv + 1); }
