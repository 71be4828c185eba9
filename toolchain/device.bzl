"""Compiles one kernel source for AMD and NVIDIA GPUs and embeds the images in a C++ library."""

load("@conda//:paths.bzl", "PREFIX")
load(":flags.bzl", "BIN", "CXX_STANDARD", "DRIVER_FLAGS", "preprocessor_flags")

_ArchitecturesInfo = provider("The GPU architectures to compile for.", fields = ["names"])

def _architectures_impl(ctx):
    if not ctx.build_setting_value:
        fail("--%s needs at least one architecture." % ctx.label)
    return _ArchitecturesInfo(names = ctx.build_setting_value)

architectures = rule(
    implementation = _architectures_impl,
    build_setting = config.string_list(flag = True),
)

_DEVICE_FLAGS = DRIVER_FLAGS + [
    CXX_STANDARD,
    "-O3",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-ffp-contract=off",
    "--offload-device-only",
    # No vendor headers or device libraries: see device.h.
    "-nogpuinc",
    "-nogpulib",
    # By default clang hashes the working directory into the image.
    "-fuse-cuid=none",
]

def _compile(ctx, output, flags):
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    ctx.actions.run(
        executable = BIN + "clang",
        arguments = _DEVICE_FLAGS + preprocessor_flags(context) + flags +
                    [ctx.file.src.path, "-o", output.path],
        inputs = depset([ctx.file.src], transitive = [context.headers]),
        outputs = [output],
        mnemonic = "DeviceCompile",
        progress_message = "Compiling %{output}",
    )

def _amd_bundle(ctx):
    bundle = ctx.actions.declare_file(ctx.label.name + ".hipfb")
    archs = ["--offload-arch=" + arch for arch in ctx.attr._amd_archs[_ArchitecturesInfo].names]

    # Version 5 loads on ROCm 5.7 and later; version 6 needs ROCm 6.3.
    flags = ["-xhip", "-c", "-mcode-object-version=5"]

    # Turning small arrays into vectors before loops are unrolled makes casts that clang 20 cannot
    # select. They end up in registers all the same.
    flags += ["-mllvm", "-disable-promote-alloca-to-vector"]

    # Constants that are hoisted out of every loop take more registers than a thread has.
    flags += ["-mllvm", "-disable-machine-licm"]

    # A function that is not inlined needs its kernel's argument copied to scratch memory.
    flags += ["-mllvm", "-amdgpu-inline-max-bb=0"]
    _compile(ctx, bundle, flags + archs)
    return bundle

def _nvidia_bundle(ctx):
    archs = ctx.attr._nvidia_archs[_ArchitecturesInfo].names
    images = []
    args = []

    # Machine code for each architecture, and PTX for the last so that newer GPUs work too.
    for kind, arch in [("elf", arch) for arch in archs] + [("ptx", archs[-1])]:
        image = ctx.actions.declare_file("%s.%s.%s" % (ctx.label.name, arch, kind))
        _compile(ctx, image, [
            "-xcuda",
            "-c" if kind == "elf" else "-S",
            "--offload-arch=" + arch,
            # Finds ptxas, and keeps clang from using any CUDA on the machine. It cannot tell the
            # version from conda's layout, so the PTX version of CUDA 12.8 is spelled out.
            "--cuda-path=" + PREFIX,
            "--cuda-feature=+ptx87",
            "-Wno-unknown-cuda-version",
        ])
        images.append(image)
        args.append("--image3=kind=%s,sm=%s,file=%s" % (kind, arch.removeprefix("sm_"), image.path))
    bundle = ctx.actions.declare_file(ctx.label.name + ".fatbin")
    ctx.actions.run(
        executable = BIN + "fatbinary",
        arguments = ["-64", "--create=" + bundle.path] + args,
        inputs = images,
        outputs = [bundle],
        mnemonic = "Fatbinary",
    )
    return bundle, images[-1]

_HEADER = """\
#pragma once

namespace {namespace} {{
extern const unsigned char k{symbol}Amd[];     // For hipModuleLoadData.
extern const unsigned char k{symbol}Nvidia[];  // For cuModuleLoadData.
}}
"""

_SOURCE = """\
#include "{header}"

#pragma clang diagnostic ignored "-Wc23-extensions"

namespace {namespace} {{
alignas(4096) const unsigned char k{symbol}Amd[] = {{
#embed "{amd}"
}};
alignas(16) const unsigned char k{symbol}Nvidia[] = {{
#embed "{nvidia}"
}};
}}
"""

def _device_images_impl(ctx):
    amd = _amd_bundle(ctx)
    nvidia, ptx = _nvidia_bundle(ctx)
    fields = {
        "amd": amd.basename,
        "header": ctx.outputs.header.short_path,
        "namespace": ctx.attr.namespace,
        "nvidia": nvidia.basename,
        "symbol": ctx.attr.symbol,
    }
    ctx.actions.write(ctx.outputs.header, _HEADER.format(**fields))
    ctx.actions.write(ctx.outputs.source, _SOURCE.format(**fields))
    return [DefaultInfo(files = depset([amd, nvidia])), OutputGroupInfo(ptx = [ptx])]

_device_images = rule(
    implementation = _device_images_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "header": attr.output(),
        "namespace": attr.string(),
        "source": attr.output(),
        "src": attr.label(allow_single_file = [".hip"]),
        "symbol": attr.string(),
        "_amd_archs": attr.label(default = ":amd_archs"),
        "_nvidia_archs": attr.label(default = ":nvidia_archs"),
    },
)

_HOST_FLAGS = [
    # `#pragma unroll` is meant for the GPUs.
    "-Wno-pass-failed",
    # A block's fibers are one thread to the sanitizers, so they can keep no record of its calls.
    "-Wno-unused-command-line-argument",
    "-fno-sanitize-thread-func-entry-exit",
    "-fsanitize-address-use-after-return=never",
]

def device_library(name, src, namespace, deps = [], testonly = False, **kwargs):
    """A cc_library that holds the GPU images of `src`, and one that holds it for the fake GPU.

    For name = "sum_kernel", sum_kernel.h declares the arrays kSumKernelAmd and kSumKernelNvidia.
    A test that links the testonly sum_kernel_host can launch the same kernels on the fake GPU.

    Args:
      name: Names the libraries, the header and its arrays.
      src: One .hip file of this package, which defines kernels with DEVICE_KERNEL.
      namespace: The C++ namespace of the arrays.
      deps: The cc_library targets whose headers `src` includes.
      testonly: Whether the images too are only for tests.
      **kwargs: Passed to both libraries.
    """
    _device_images(
        name = name + "_images",
        testonly = testonly,
        src = src,
        deps = deps + [Label(":device")],
        header = name + ".h",
        source = name + ".cc",
        namespace = namespace,
        symbol = name.title().replace("_", ""),
    )
    native.cc_library(
        name = name,
        testonly = testonly,
        srcs = [name + ".cc"],
        hdrs = [name + ".h"],
        textual_hdrs = [name + "_images"],
        # clang lists embedded files by absolute path, which Bazel refuses in another output base.
        tags = ["no-cache"],
        **kwargs
    )
    native.cc_library(
        name = name + "_host",
        testonly = True,
        srcs = [Label("//base/gpu/fake:kernel_source.cc")],
        copts = _HOST_FLAGS,
        local_defines = ["RCCL_KERNEL_SOURCE=(%s/%s)" % (native.package_name(), src)],
        textual_hdrs = [src],
        deps = deps + [Label("//base/gpu/fake:device_host")],
        alwayslink = True,
        **kwargs
    )
