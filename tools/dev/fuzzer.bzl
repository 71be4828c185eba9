"""Fuzz targets."""

load("//toolchain:cc.bzl", "cc_binary")

def cc_fuzzer(name, deps):
    """Makes a libFuzzer program of NAME.cc, which defines what fuzzer.h declares, and NAME_test.

    Args:
      name: The program's. Under `--config=asan`, coverage guides it in the files that .bazelrc lists.
      deps: As for a cc_binary.
    """
    cc_binary(
        name = name,
        testonly = True,
        srcs = [name + ".cc"],
        linkopts = ["-fsanitize=fuzzer"],
        deps = deps + ["//tools/dev:fuzzer"],
    )
    native.sh_test(
        name = name + "_test",
        srcs = ["//tools/dev:fuzzer_test.sh"],
        args = ["$(rootpath :%s)" % name],
        data = [name, "//tools/dev:cases"],
        tags = ["asan"],
    )
