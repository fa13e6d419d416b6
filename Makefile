# Every target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

PIP := $(VENV)/bin/python -m pip --disable-pip-version-check
# Development builds compile one CUDA architecture: that of the first GPU, or else sm_90.
GPU_ARCHITECTURE := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null | grep -m1 '^[0-9]')
ONE_ARCHITECTURE := TORCH_CUDA_ARCH_LIST="$(or $(TORCH_CUDA_ARCH_LIST),$(GPU_ARCHITECTURE),9.0)"
BUILD := $(ONE_ARCHITECTURE) $(VENV)/bin/python setup.py --quiet build_ext
PYTEST := $(VENV)/bin/python -m pytest
WITH_DATA := $(if $(DATA),--data "$(DATA)")

.PHONY: demo test lint docs bench sanitized-build sanitize fuzz stress stress-avx512 test-avx512 test-qemu compile-check gpu-check dist dist-check build clean

demo: build
	$(VENV)/bin/python -m references.demo $(WITH_DATA)

test: $(VENV)/.dev
	TORCHAUG_EXT_CUDA_ON_HOST=1 $(BUILD) --inplace
	$(PYTEST) -q -n auto --maxprocesses 4

lint: $(VENV)/.dev $(VENV)/.docs
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

# The manual and the generated API reference, in build/site. Any warning fails the build.
docs: build $(VENV)/.docs
	$(VENV)/bin/python -m mkdocs build

# WHAT is targets, opencv, files, loaders or sweep; by default, the classification workloads.
bench: build $(VENV)/.bench
	$(VENV)/bin/python -m benchmarks$(if $(WHAT),.$(WHAT)) $(WITH_DATA) $(ARGS)

KERNEL_TESTS := $(patsubst %,tests/test_%.py,geometry color warps mixing properties native evaluator tracing cuda flow targets files jpeg jpeg_fuzz stress image_call opencv_operations distortions)
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

SANITIZED_PYTEST = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
ASAN_OPTIONS=detect_leaks=0 $(PYTEST) -q -n 2 --capture=sys -m "not gpu"
EMULATE_AVX512 := -DTORCHAUG_EMULATE_AVX512 -mavx2 -mf16c -O1 -Wno-psabi

sanitized-build: $(VENV)/.dev
	TORCHAUG_EXT_CUDA=0 TORCHAUG_EXT_CUDA_ON_HOST=1 TORCHAUG_EXT_FLAGS="$(SANITIZERS) -O1 -g1" \
	$(BUILD) -b build/sanitize -t build/sanitize

# The kernel tests, CPU and CUDA, under AddressSanitizer and UndefinedBehaviorSanitizer. Needs g++.
sanitize: sanitized-build
	$(SANITIZED_PYTEST) $(KERNEL_TESTS) --libraries=build/sanitize/torchaug_ext

# Random pipelines with new seeds under the sanitizers, for $(STRESS) seconds on each target.
STRESS ?= 900
STRESS_TEST = $(SANITIZED_PYTEST) -rP tests/test_stress.py::test_random_pipelines_agree_with_the_torch_back_end --stress=$(STRESS)
stress: sanitized-build
	$(STRESS_TEST) -n 3 --libraries=build/sanitize/torchaug_ext

# $(FUZZ) mutated JPEG files on each instruction set, against Pillow and under the sanitizers.
FUZZ ?= 500000
fuzz: sanitized-build
	TORCHAUG_EXT_FUZZ_INPUTS=$(FUZZ) $(SANITIZED_PYTEST) -rP tests/test_jpeg_fuzz.py --libraries=build/sanitize/torchaug_ext

stress-avx512: $(VENV)/.dev
	TORCHAUG_EXT_CUDA=0 TORCHAUG_EXT_FLAGS="$(SANITIZERS) $(EMULATE_AVX512)" $(BUILD) -b build/both -t build/both
	$(STRESS_TEST) -n 0 --libraries=build/both/torchaug_ext --targets=avx512

# The AVX-512 kernels on a CPU with AVX2, with their intrinsics emulated. Needs SIMDe's headers (libsimde-dev).
test-avx512: $(VENV)/.dev
	TORCHAUG_EXT_CUDA=0 TORCHAUG_EXT_FLAGS="$(EMULATE_AVX512)" $(BUILD) -b build/emulated -t build/emulated
	$(PYTEST) -q -n 2 -m "not gpu" $(KERNEL_TESTS) -k avx512 --libraries=build/emulated/torchaug_ext --targets=avx512

# The baseline kernels on an x86 CPU without AVX, and on Arm. Needs qemu-user and g++-aarch64-linux-gnu.
EMULATED_BUILD := -std=c++20 -O3 -fno-math-errno -static -Wno-psabi -Icsrc -Ibuild/include tests/emulated_cpu.cpp \
csrc/plan/*.cpp csrc/jpeg/*.cpp csrc/cpu/run.cpp csrc/cpu/scratch.cpp csrc/cpu/isa_*.cpp
EMULATED_PYTEST := $(PYTEST) -q -n 2 $(patsubst %,tests/test_%.py,geometry color warps mixing properties flow targets opencv_operations distortions) \
-k baseline --targets=baseline
test-qemu: build $(VENV)/.dev
	$(CXX) $(EMULATED_BUILD) -o build/kernels-x86
	$(EMULATED_PYTEST) --emulated="qemu-x86_64 -cpu Nehalem build/kernels-x86"
	aarch64-linux-gnu-g++ $(EMULATED_BUILD) -o build/kernels-arm
	$(EMULATED_PYTEST) --emulated="qemu-aarch64 build/kernels-arm"

# The CUDA kernels stay within their registers, and the bindings compile against the oldest supported torch.
OLDEST := build/torch-2.11
compile-check: build
	$(VENV)/bin/python tests/check_kernel_resources.py
	test -d $(OLDEST) || $(PIP) install --quiet --no-deps --no-compile --target $(OLDEST) \
	--python-version 3.12 --only-binary=:all: "torch==2.11.0"
	$(CXX) -std=c++20 -fsyntax-only -DTORCH_TARGET_VERSION=0x020B000000000000 -I$(OLDEST)/torch/include \
	-Icsrc -Ibuild/include csrc/cpu/ops.cpp csrc/cuda/ops.cpp

# Everything that needs a GPU. It installs nothing: $(PYTHON) needs the packages that docs/gpu.md lists.
GPU_PYTEST := $(PYTHON) -m pytest -q -p no:cacheprovider -p no:benchmark --no-skips --targets=cuda
GPU_SANITIZER := PYTORCH_NO_CUDA_MEMORY_CACHING=1 TORCHAUG_EXT_EXAMPLES=20 timeout 100 \
compute-sanitizer --error-exitcode 1 --kernel-name kns=torchaug_kernel
gpu-check: export PATH := $(subst $(abspath $(VENV))/bin:,,$(PATH))
gpu-check:
	$(ONE_ARCHITECTURE) $(PYTHON) setup.py --quiet build_ext --inplace
	OMP_NUM_THREADS=1 $(GPU_PYTEST) -n auto --maxprocesses 12 -m "gpu$(if $(TORCHAUG_EXT_TEST_DATA),, and not data)" $(KERNEL_TESTS) \
	tests/test_cuda_self_check.py tests/test_cuda_fake_streams.py tests/test_compile.py tests/test_loading.py
	$(GPU_PYTEST) tests/test_cuda_streams.py
	$(GPU_SANITIZER) --tool memcheck $(GPU_PYTEST) tests/test_properties.py tests/test_cuda.py -k "back_ends or byte"
	$(GPU_SANITIZER) --tool racecheck $(GPU_PYTEST) tests/test_cuda_self_check.py -k every_kernel
	$(PYTHON) -m benchmarks.gpu $(WITH_DATA)

# The wheel is built from the sdist, for every CUDA architecture.
dist: $(VENV)/.dev
	rm -rf dist
	$(VENV)/bin/python -m build --no-isolation

# The wheel, the sdist and the last commit each install and run in a new environment with only the declared dependencies.
dist-check: dist-check-wheel dist-check-sdist dist-check-git
dist-check-wheel dist-check-sdist: dist
dist-check-wheel: SOURCE = dist/*.whl
dist-check-sdist: SOURCE = dist/*.tar.gz
dist-check-git: SOURCE = "git+file://$(CURDIR)"
dist-check-wheel dist-check-sdist dist-check-git:
	$(PYTHON) -m venv --clear build/$@
	$(ONE_ARCHITECTURE) build/$@/bin/python -m pip --disable-pip-version-check install --quiet --no-compile $(SOURCE)
	cd / && "$(CURDIR)/build/$@/bin/python" -I "$(CURDIR)/tests/check_installed.py"
	rm -rf build/$@

build: $(VENV)/.installed
	$(BUILD) --inplace

PRINT_REQUIREMENTS := import tomllib; metadata = tomllib.load(open('pyproject.toml', 'rb')); \
print(*metadata['build-system']['requires'], *metadata['project']['dependencies'], sep='\n')
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -c "$(PRINT_REQUIREMENTS)" > $(VENV)/requirements.txt
	$(PIP) install --quiet -r $(VENV)/requirements.txt
	$(ONE_ARCHITECTURE) $(PIP) install --quiet --no-build-isolation --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.docs: $(VENV)/.%: requirements/%.txt $(VENV)/.installed
	$(PIP) install --quiet -r requirements/$*.txt
	touch $@

clean:
	rm -rf build dist torchaug_ext/*.so *.egg-info
