"""The host toolchain: clang, lld, libstdc++ and the glibc sysroot of the environment."""

load("@bazel_tools//tools/build_defs/cc:action_names.bzl", "ACTION_NAMES")
load("@bazel_tools//tools/cpp:cc_toolchain_config_lib.bzl", "feature", "flag_group", "flag_set", "tool_path", "with_feature_set")
load("@conda//:paths.bzl", "PREFIX")
load(":flags.bzl", "BIN", "CXX_STANDARD", "DRIVER_FLAGS", "GCC", "SYSROOT")

_CXX = [ACTION_NAMES.cpp_compile]
_COMPILE = _CXX + [ACTION_NAMES.c_compile, ACTION_NAMES.assemble, ACTION_NAMES.preprocess_assemble]
_LINK_EXECUTABLE = [ACTION_NAMES.cpp_link_executable]
_LINK_SHARED = [ACTION_NAMES.cpp_link_dynamic_library]
_LINK = _LINK_EXECUTABLE + _LINK_SHARED

_TOOLS = {
    "ar": "llvm-ar",
    "cpp": "clang-cpp",
    "gcc": "clang",
    "gcov": "llvm-cov",
    "ld": "ld.lld",
    "nm": "llvm-nm",
    "objcopy": "llvm-objcopy",
    "objdump": "llvm-objdump",
    "strip": "llvm-strip",
}

def _flags(actions, flags, **kwargs):
    return flag_set(actions = actions, flag_groups = [flag_group(flags = flags, **kwargs)])

def _sanitizer(name, checks):
    return feature(name = name, flag_sets = [
        _flags(_COMPILE + _LINK, ["-fsanitize=" + checks, "-fno-sanitize-recover=all"]),
        _flags(_COMPILE, ["-O1", "-gline-tables-only", "-UNDEBUG"]),
        _flags(_LINK_EXECUTABLE, ["-fsanitize-link-c++-runtime"]),
    ])

_FEATURES = [
    feature(name = "supports_pic", enabled = True),
    feature(name = "supports_start_end_lib", enabled = True),
    feature(name = "default_compile_flags", enabled = True, flag_sets = [
        _flags(_COMPILE, DRIVER_FLAGS + [
            "-fvisibility=hidden",
            "-ffunction-sections",
            "-fdata-sections",
            "-fno-omit-frame-pointer",
            # A fused multiply-add would round differently on each back end.
            "-ffp-contract=off",
        ]),
        _flags(_CXX, [CXX_STANDARD]),
    ]),
    feature(name = "default_link_flags", enabled = True, flag_sets = [
        _flags(_LINK, DRIVER_FLAGS + [
            "--driver-mode=g++",
            "-fuse-ld=lld",
            "-pthread",
            # Libraries, tools and tests run on other machines, so they need glibc alone.
            "-static-libstdc++",
            "-static-libgcc",
            "-Wl,--gc-sections,--build-id,-z,relro,-z,now",
        ]),
    ]),
    # Warnings in other repositories' headers are not the project's.
    feature(name = "external_include_paths", enabled = True, flag_sets = [
        _flags(
            _COMPILE,
            ["-isystem", "%{external_include_paths}"],
            expand_if_available = "external_include_paths",
            iterate_over = "external_include_paths",
        ),
    ]),
    feature(name = "dbg", flag_sets = [_flags(_COMPILE, ["-g"])]),
    feature(name = "opt", flag_sets = [
        _flags(_COMPILE, ["-O2", "-DNDEBUG"]),
        # libstdc++.a brings 8 MB of debug information. Sanitized binaries keep their line
        # tables, and leave the sanitizer's symbols for the executable to define.
        flag_set(
            actions = _LINK,
            flag_groups = [flag_group(flags = ["-Wl,--strip-debug,--no-undefined"])],
            with_features = [with_feature_set(not_features = ["asan", "tsan"])],
        ),
    ]),
    _sanitizer("asan", "address,undefined"),
    _sanitizer("tsan", "thread"),
]

def _cc_config_impl(ctx):
    return cc_common.create_cc_toolchain_config_info(
        ctx = ctx,
        toolchain_identifier = "conda-clang",
        compiler = "clang",
        target_cpu = "k8",
        target_libc = "glibc",
        target_system_name = "x86_64-conda-linux-gnu",
        features = _FEATURES,
        tool_paths = [tool_path(name = name, path = BIN + tool) for name, tool in _TOOLS.items()],
        # The last is how precompiled headers name their sources: see cc.bzl.
        cxx_builtin_include_directories = [GCC, SYSROOT, PREFIX + "/lib/clang", "/proc/self/cwd"],
    )

cc_config = rule(implementation = _cc_config_impl, provides = [CcToolchainConfigInfo])
