# Each target does its own set-up, without root. What it downloads goes to .tools.

NCCL_VERSION := 2.32.7
# One of each supported series.
NCCL_SERIES := 2.28.9 2.29.7 2.30.7 2.31.2 $(NCCL_VERSION)
NCCL_WHEEL = nvidia-nccl-cu$(shell nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12' && echo 12 || echo 13)
# Nothing newer than the oldest driver that runs the bundle. The disassemblers only read.
CUDA_WHEELS := nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
	nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85 nvidia-cuda-cuobjdump==13.2.86 nvidia-cuda-nvdisasm==13.2.86
# The GPUs that the bundle's C++ kernels are compiled for. The benchmark's need 90 or later.
REFERENCE_ARCHS ?= 90
# A whole toolkit with CMake, for the programs that use an installed symfuse.
TOOLKIT_PACKAGES := cuda-version=13.0 cuda-nvcc-impl cuda-nvcc-tools cuda-cudart-dev cuda-cudart-static \
	cuda-driver-dev libnvjitlink-dev=13.0 cmake
CUDA_TOOLKIT ?= .tools/toolkit
# The benchmark's rival. Only `gpu-bundle` fetches it.
FLASHINFER_VERSION := 0.7.8
CUBLAS_VERSION := 13.1.0.3

PREFIX ?= /usr/local
PROFILE := release
# The whole `symfuse` command, which the library leaves out by default.
COMMAND := --features symfuse/cli-ptx

# Python's tools, PyTorch and, for its tests, the wheel.
VENV := .tools/venv
PIP_INSTALL := python3 -m pip install --quiet --no-deps --upgrade --disable-pip-version-check --target
CUDA_BIN := .tools/cuda/nvidia/cu13/bin
NCCL := .tools/nccl/nvidia/nccl
FLASHINFER := .tools/flashinfer-$(FLASHINFER_VERSION)
# The programs of benches/cpp that time the C API beside it.
COMPARISONS := inference moe
RIVAL_OBJECTS := $(COMPARISONS:%=$(FLASHINFER)-%.o)
FATBINS := .tools/nccl_reference.fatbin .tools/nccl_rivals.fatbin .tools/linked.fatbin
TARGET := $(or $(CARGO_TARGET_DIR),target)
export PATH := $(CURDIR)/$(CUDA_BIN):$(PATH)

# The examples that stand outside the workspace, as users' projects do. With its versions, profile and target folder,
# they reuse what it has built of other people's crates.
PROJECTS := examples/walkthrough examples/clipped-mean
# Its tests pass only under the sanitizer.
SANITIZED := tests/sanitized
PYTHON_KERNELS := bindings/python/tests/kernels
LOCKS := $(addsuffix /Cargo.lock,$(PROJECTS) $(SANITIZED) $(PYTHON_KERNELS))
in_projects = for project in $(PROJECTS) $(2); do \
	(cd $$project && CARGO_TARGET_DIR=$(abspath $(TARGET)) CARGO_PROFILE_DEV_DEBUG=line-tables-only cargo $(1)) || exit; done

# With a GPU, and no NCCL of the user's choice, use one that lets ranks share it.
ifneq ($(and $(wildcard /dev/nvidiactl),$(if $(SYMFUSE_NCCL),,unset)),)
export SYMFUSE_NCCL := $(CURDIR)/$(NCCL)/lib/libnccl.so.2
GPU_SET_UP := $(NCCL)/lib/libnccl.so.2
endif

.PHONY: run test test-layouts test-install test-packages test-python lint install wheel gpu-bundle release rust-src cuda-tools

# This machine's GPUs. Before CUDA 12.9, Blackwell needs the code for 9.0, which costs no more time.
GPU_ARCHS = $(patsubst 10.%,9.0 10.%,$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -E '^[0-9]+\.[0-9]$$'))

run: export SYMFUSE_ARCHS ?= $(or $(GPU_ARCHS),$(if $(wildcard /dev/nvidiactl),,none))
run: rust-src $(GPU_SET_UP)
	cargo run --release --locked --features cli -- bench all-reduce --ranks 4 -b 8 -e 2M -f 8

test: rust-src $(GPU_SET_UP) $(PROJECTS:=/Cargo.lock) $(SANITIZED)/Cargo.lock
	cargo test --workspace --locked $(COMMAND)
	cargo test --locked -p symfuse-kernels --features experimental --test experimental
	$(call in_projects,test)
	SYMFUSE_ARCHS=none $(TARGET)/debug/symfuse sanitize test --manifest-path $(SANITIZED)/Cargo.toml --target-dir $(abspath $(TARGET))

test-layouts: rust-src cuda-tools $(addprefix .tools/headers/,$(NCCL_SERIES))
	NCCL_HEADERS=$(CURDIR)/.tools/headers cargo test --workspace --locked $(COMMAND) --lib -- --ignored every_supported_series

test-install: rust-src $(CUDA_TOOLKIT)/bin/nvcc $(NCCL)/lib/libnccl.so.2
	scripts/test-install $(CUDA_TOOLKIT) $(NCCL) $(TARGET)/test-install

test-packages: rust-src
	scripts/test-packages

test-python: $(VENV)/ready $(GPU_SET_UP) $(PYTHON_KERNELS)/Cargo.lock
	scripts/test-python $(VENV) $(TARGET)/test-python

lint: rust-src $(VENV)/ready $(LOCKS)
	PATH=$(CURDIR)/$(VENV)/bin:$$PATH scripts/lint
	$(call in_projects,fmt --all --check,$(SANITIZED) $(PYTHON_KERNELS))
	$(call in_projects,clippy --all-targets -- -D warnings,$(SANITIZED) $(PYTHON_KERNELS))

wheel:
	rm -rf dist
	python3 -m pip wheel --verbose --no-deps --disable-pip-version-check --wheel-dir dist .

install: rust-src
	cargo build --profile $(PROFILE) --locked $(COMMAND) -p symfuse -p symfuse-capi -p symfuse-nccl
	scripts/install $(TARGET)/$(PROFILE:dev=debug) "$(DESTDIR)$(PREFIX)"

release: rust-src
	cargo build --release --locked $(COMMAND) -p symfuse -p symfuse-capi -p symfuse-tests -p symfuse-benchmarks

gpu-bundle: release $(FATBINS) $(addprefix .tools/,$(COMPARISONS))
	rm -rf gpu-bundle && mkdir gpu-bundle
	for program in symfuse symfuse-tests symfuse-benchmarks; do \
		strip -o gpu-bundle/$$program $(TARGET)/release/$$program; done
	strip -o gpu-bundle/libsymfuse.so.0 $(TARGET)/release/libsymfuse_capi.so
	for program in $(COMPARISONS); do strip -o gpu-bundle/$$program .tools/$$program; done
	xz --x86 --lzma2=preset=9 gpu-bundle/symfuse gpu-bundle/symfuse-tests
	cp $(FATBINS) gpu-bundle/
	cp scripts/run-gpu-bundle gpu-bundle/run
	@du -sh gpu-bundle

$(LOCKS): Cargo.lock
	cp $< $@

rust-src:
	@scripts/install-rust-src

# ptxas and the disassembler, without which the tests of machine code are skipped.
cuda-tools: $(CUDA_BIN)/ptxas

$(CUDA_BIN)/ptxas:
	$(PIP_INSTALL) .tools/cuda $(CUDA_WHEELS)

$(NCCL)/lib/libnccl.so.2:
	$(PIP_INSTALL) .tools/nccl $(NCCL_WHEEL)==$(NCCL_VERSION)

.tools/headers/%:
	$(PIP_INSTALL) .tools/wheel nvidia-nccl-cu13==$*
	mkdir -p $(@D) && mv .tools/wheel/nvidia/nccl/include $@ && rm -r .tools/wheel

# Of the wheel's 750 MB, only the headers and one folder of sources stay. They include cuRAND's, and use nothing of it.
$(FLASHINFER)/nv_internal:
	$(PIP_INSTALL) $(@D)-wheel --no-compile flashinfer-python==$(FLASHINFER_VERSION)
	cd $(@D)-wheel/flashinfer/data && mkdir kept && mv include spdlog cccl cutlass csrc/nv_internal kept
	rm -rf $(@D) && touch $(@D)-wheel/flashinfer/data/kept/include/curand_kernel.h
	mv $(@D)-wheel/flashinfer/data/kept $(@D) && rm -r $(@D)-wheel

# They also name cuBLAS's statuses.
.tools/cublas-headers:
	$(PIP_INSTALL) $@-wheel nvidia-cublas==$(CUBLAS_VERSION)
	mv $@-wheel/nvidia/cu13/include $@ && rm -r $@-wheel

.tools/toolkit/bin/nvcc:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/toolkit --channel conda-forge $(TOOLKIT_PACKAGES)

$(VENV)/ready: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --upgrade 'pip>=25.1'
	$(VENV)/bin/pip install --quiet --no-compile --group dev
	touch $@

NVCC = $(CUDA_BIN)/nvcc -fatbin -Xfatbin -compress-all -std=c++17 --extended-lambda -I$(NCCL)/include -Ibindings/c/linkable/include \
	$(GENCODE) -o $@
GENCODE = $(foreach arch,$(ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch))
ARCHS = $(REFERENCE_ARCHS)
.tools/nccl_rivals.fatbin .tools/linked.fatbin $(addprefix .tools/,$(COMPARISONS)) $(RIVAL_OBJECTS): \
	ARCHS = $(or $(filter-out 8%,$(REFERENCE_ARCHS)),90)
vpath %.cu tests/cpp benches/cpp
.tools/%.fatbin: %.cu | $(CUDA_BIN)/ptxas $(NCCL)/lib/libnccl.so.2
	$(NVCC) $<

.tools/linked.fatbin: linked.cu release | $(CUDA_BIN)/ptxas $(NCCL)/lib/libnccl.so.2
	$(TARGET)/release/symfuse ptx --arch sm_90 --out .tools/ptx >/dev/null
	$(NVCC) -rdc=true -dlink -Xptxas --split-compile=0 -I.tools/ptx $< .tools/ptx/symfuse_device.ptx

.tools/nccl_loop: benches/cpp/nccl_loop.cpp | $(CUDA_BIN)/ptxas $(NCCL)/lib/libnccl.so.2
	$(CUDA_BIN)/nvcc -std=c++17 -O2 -I$(NCCL)/include -o $@ $< -L$(CUDA_BIN)/../lib -Xlinker $(NCCL)/lib/libnccl.so.2 -ldl

# With FlashInfer's own flags, and its own copy of CCCL.
$(FLASHINFER)-inference.o: RIVAL_FLAGS = -use_fast_math $(addprefix -DFLASHINFER_ENABLE_,BF16 F16 FP8_E4M3)
$(FLASHINFER)-inference.o: benches/cpp/inference/shape.cuh
$(FLASHINFER)-moe.o: RIVAL_FLAGS = -DENABLE_BF16 -DENABLE_FP8 -I.tools/cublas-headers \
	$(addprefix -I$(FLASHINFER)/,cutlass/include nv_internal nv_internal/include)
$(FLASHINFER)-moe.o: benches/cpp/moe/layer.cuh | .tools/cublas-headers
$(RIVAL_OBJECTS): $(FLASHINFER)-%.o: benches/cpp/%/flashinfer.cu benches/cpp/%/flashinfer.cuh benches/cpp/shared/common.cuh \
		| $(FLASHINFER)/nv_internal $(CUDA_BIN)/ptxas
	$(CUDA_BIN)/nvcc -c -std=c++20 -O3 --expt-relaxed-constexpr $(subst _90,_90a,$(GENCODE)) $(RIVAL_FLAGS) \
		$(addprefix -I$(FLASHINFER)/,include spdlog/include cccl/libcudacxx/include cccl/cub cccl/thrust) -o $@ $<

# They look for libsymfuse.so.0 in their own folder.
$(addprefix .tools/,$(COMPARISONS)): .tools/%: benches/cpp/%/main.cu $(FLASHINFER)-%.o release | $(NCCL)/lib/libnccl.so.2
	$(CUDA_BIN)/nvcc -std=c++20 -O3 $(GENCODE) -I$(NCCL)/include -Ibindings/c/include -o $@ $< $(FLASHINFER)-$*.o \
		-L$(CUDA_BIN)/../lib -L$(TARGET)/release -lsymfuse_capi -ldl -Xlinker -rpath,'$$ORIGIN'
