"""Bazel's C++ rules, with the standard library, Abseil and GoogleTest precompiled.

Parsing those is most of the time that a source file takes to compile. clang-tidy parses each file
by itself, so a missing include still fails `./dev lint`.
"""

load("@bazel_tools//tools/build_defs/cc:action_names.bzl", "ACTION_NAMES")
load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

def _precompiled_header_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    features = cc_common.configure_features(
        ctx = ctx,
        cc_toolchain = toolchain,
        requested_features = ctx.features,
        unsupported_features = ctx.disabled_features,
    )
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [library[CcInfo].compilation_context for library in ctx.attr.deps],
    )
    output = ctx.actions.declare_file(ctx.label.name + ".pch")
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = features,
        source_file = ctx.file.src.path,
        output_file = output.path,
        user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + [
            "-xc++-header",
            "-fpch-instantiate-templates",
            "-Xclang",
            "-fno-pch-timestamp",
        ],
        system_include_directories = depset(transitive = [context.system_includes, context.external_includes]),
        quote_include_directories = depset(["."]),
        use_pic = True,
    )
    action = {"action_name": ACTION_NAMES.cpp_compile, "feature_configuration": features}
    ctx.actions.run(
        executable = cc_common.get_tool_for_action(**action),
        arguments = cc_common.get_memory_inefficient_command_line(variables = variables, **action),
        # The output names its headers by absolute paths, and these hold in every sandbox.
        env = {"PWD": "/proc/self/cwd"},
        inputs = depset([ctx.file.src] + ctx.files.hdrs, transitive = [context.headers]),
        outputs = [output],
        mnemonic = "PrecompileHeader",
    )
    headers = depset([output, ctx.file.src] + ctx.files.hdrs, transitive = [context.headers])
    return [
        DefaultInfo(files = depset([output])),
        CcInfo(compilation_context = cc_common.create_compilation_context(headers = headers)),
    ]

precompiled_header = rule(
    implementation = _precompiled_header_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "hdrs": attr.label_list(allow_files = [".h"]),
        "src": attr.label(allow_single_file = [".h"]),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)

def _with_header(attributes, testonly, deps_name):
    sources = attributes.get("srcs", [])

    # A precompiled header serves only C++ that has the very flags that it had.
    if (type(sources) != "list" or "copts" in attributes or "features" in attributes or
        not any([source.endswith(".cc") for source in sources])):
        return attributes
    header = "//toolchain:precompiled" + ("_for_tests" if testonly else "")
    return attributes | {
        "copts": ["-include-pch", "$(execpath %s)" % header],
        deps_name: attributes.get(deps_name, []) + [header],
    }

def cc_library(name, **kwargs):
    native.cc_library(name = name, **_with_header(kwargs, kwargs.get("testonly"), "implementation_deps"))

def cc_binary(name, **kwargs):
    native.cc_binary(name = name, **_with_header(kwargs, kwargs.get("testonly"), "deps"))

def cc_test(name, **kwargs):
    native.cc_test(name = name, **_with_header(kwargs, True, "deps"))
