load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

# Third-party packages come from the active Python environment; see .bazelrc. The glob follows the
# links in anchor_jax/ to models/ and pallas_kernels/.
py_library(
    name = "library",
    srcs = glob(["anchor_jax/**/*.py"]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_binary(
    name = "anchor-jax",
    srcs = ["anchor_jax/__main__.py"],
    main = "anchor_jax/__main__.py",
    deps = [":library"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        [
            "docs/*.py",
            "studies/*.py",
            "tests/**/*.py",
        ],
        exclude = ["tests/**/*_test.py"],
    ),
    data = glob([
        "docs/*.md",
        "tests/data/**",
    ]) + [
        "CHANGELOG.md",
        "README.md",
    ],
    deps = [":library"],
)

[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = [path],
        data = ["BUILD"],
        main = path,
        deps = [":test_support"],
    )
    for path in glob(["tests/**/*_test.py"])
]
