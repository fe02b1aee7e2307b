PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
OTHER_TORCHES := test-torch-2.11 test-torch-2.14
WORKERS := -n 2 --dist worksteal
# The npu device cannot be removed from a process, so its tests get a run of their own.
ON_NPU := --ascend tests/ascend/on_npu
TWO_NPUS := UNCANN_DEVICES=2
PROJECTS_VENV ?= .venv-projects
VLLM_VENV ?= .venv-vllm
DOCS_VENV ?= .venv-docs

# Container images often set this. `install` compiles nothing ahead, so every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs manual benchmarks bench-llama-cpp test lint test-npu test-ci test-model test-slow test-mutants test-sweep test-stress test-package $(OTHER_TORCHES)
.PHONY: test-projects vllm test-vllm gpu gpu-warm gpu-test gpu-check gpu-bench gpu-native gpu-tune

# Without the hub, the last part says so and exits with 2, which does not fail the demo.
demo: .venv/installed
	@printf '1. Code that runs on CUDA, but that an Ascend chip would refuse (examples/spread.py)\n\n'
	@$(BIN)/uncann run python examples/spread.py
	@printf '\n2. A fused kernel beside torch.compile and eager PyTorch\n\n'
	@$(BIN)/uncann bench --only "add_rms_norm_mx_quant e4m3 4096x7168" --rounds 15
	@printf '\n3. transformers, unpatched, runs a real model on the npu (examples/generate.py)\n\n'
	@KINETO_LOG_LEVEL=6 $(BIN)/uncann run python examples/generate.py || [ $$? -eq 2 ]

# The site is built from a copy with the repository's layout, so the same links work in both.
docs: $(DOCS_VENV)/installed
	rm -rf build/manual build/site
	mkdir -p build/manual/examples
	cp -R *.md docs build/manual
	cp examples/*.py build/manual/examples
	$(DOCS_VENV)/bin/zensical build --clean --strict
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

# pip builds llama.cpp for this CPU, which takes minutes and a C++ compiler. Ready-made builds may lack its vector code.
.venv/llama-cpp: .venv/installed
	$(BIN)/pip install --quiet --no-binary llama-cpp-python llama-cpp-python gguf
	touch $@

bench-llama-cpp: .venv/llama-cpp
	$(BIN)/uncann bench --only Llama-1B

# Writes the figures of docs/benchmarks.md and the README, from one run. Keep the machine quiet.
benchmarks: .venv/llama-cpp
	mkdir -p build
	$(BIN)/uncann bench --rounds 15 --json --plot docs/benchmarks.svg > build/benchmarks.json
	$(BIN)/python -m tests.bench.page build/benchmarks.json

# Writes the pages of docs/ that come from the code. The tests fail while one of them is out of date.
manual: .venv/installed
	$(BIN)/uncann supported > docs/ascend-support.md.new
	mv docs/ascend-support.md.new docs/ascend-support.md
	$(BIN)/python -m tests.ascend.manual
	$(BIN)/python -m tests.manual

test: lint
	$(BIN)/pytest $(WORKERS)
	$(TWO_NPUS) $(BIN)/pytest $(WORKERS) $(ON_NPU)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-npu: .venv/installed
	$(TWO_NPUS) $(BIN)/pytest $(WORKERS) $(ON_NPU)

test-ci: .venv/installed
	$(BIN)/pytest $(WORKERS) -m "slow and ci"
	$(TWO_NPUS) $(BIN)/pytest $(ON_NPU) -m "slow and ci"
	UNCANN_NATIVE=0 $(TWO_NPUS) $(BIN)/pytest $(WORKERS) $(ON_NPU)

test-model: .venv/installed
	$(BIN)/pytest -m hub
	$(TWO_NPUS) $(BIN)/pytest $(ON_NPU) -m hub

test-slow: .venv/installed
	$(BIN)/pytest -m "slow and not triton"
	$(BIN)/pytest -n 2 -m "slow and triton"
	$(TWO_NPUS) $(BIN)/pytest $(WORKERS) $(ON_NPU) -m slow
	UNCANN_NATIVE=0 $(TWO_NPUS) $(BIN)/pytest $(WORKERS) $(ON_NPU) -m slow

test-mutants: .venv/installed
	$(BIN)/python -m tests.bench.mutate $(ONLY)

test-sweep: .venv/installed
	$(BIN)/python -m tests.models.sweep.page > docs/architectures.md.new
	mv docs/architectures.md.new docs/architectures.md

test-stress: .venv/installed
	$(BIN)/pytest tests/stress -m "slow or not slow" --hypothesis-profile long

test-package: .venv/installed
	$(BIN)/pytest -m package

# Other projects, unpatched. RUN_OPTIONS go to each `uncann run`.
test-projects: $(PROJECTS_VENV)/installed
	UNCANN_TEST_RUN_OPTIONS="$(RUN_OPTIONS)" $(PROJECTS_VENV)/bin/pytest tests/projects --confcutdir tests/projects -m projects

vllm: $(VLLM_VENV)/installed
	@echo "Try: $(VLLM_VENV)/bin/uncann run vllm serve $(MODEL) --host 127.0.0.1 --max-model-len 2048 --max-num-seqs 4"

test-vllm: $(VLLM_VENV)/installed
	$(VLLM_VENV)/bin/pytest tests/vllm --confcutdir tests/vllm -m projects

# The oldest and the newest torch that are supported. Each keeps an environment of about 6 GB.
$(OTHER_TORCHES): test-torch-%: .venv-torch-%/installed
	.venv-torch-$*/bin/pytest $(WORKERS)
	$(TWO_NPUS) .venv-torch-$*/bin/pytest $(WORKERS) $(ON_NPU)

# For a machine with a GPU and its own torch and Triton: these install nothing. tests/gpu/steps.py has their steps.
RESULTS ?= gpu-results
GPU_OPTIONS := "$(RESULTS)" $(if $(QUICK),--quick) $(if $(REHEARSE),--rehearse)

gpu:
	@$(PYTHON) -m tests.gpu.run gpu $(GPU_OPTIONS)

gpu-warm gpu-test gpu-check gpu-bench gpu-native gpu-tune: gpu-%:
	@$(PYTHON) -m tests.gpu.run $* $(GPU_OPTIONS)

# The environment in $(@D), with torch $(1). torch goes first, so that nothing that depends on it chooses another version.
# If it brings no Triton of its own, the tests get the oldest that is supported.
# Most of the modules are never imported, so none is compiled ahead.
define install
$(PYTHON) -m venv $(@D)
$(@D)/bin/pip install --quiet --no-compile "torch==$(1)"
$(@D)/bin/pip show --quiet triton 2>/dev/null || $(@D)/bin/pip install --quiet --no-compile triton==3.6.0
$(@D)/bin/pip install --quiet --no-compile "torch==$(1)" --editable ".[dev]"
touch $@
endef

.venv/installed: pyproject.toml
	$(call install,2.13.0)

.venv-torch-%/installed: pyproject.toml
	$(call install,$*.*)

# The generated pages are committed, so the site needs neither uncann nor torch.
$(DOCS_VENV)/installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile zensical==0.1.6
	touch $@

# DeepSpeed goes before torch, so that its build looks for no accelerator. LLaMA-Factory imports torchaudio and uses none
# of it, and torchaudio's libraries load only beside the torch that they were built for.
$(PROJECTS_VENV)/installed: tests/projects/requirements.txt
	$(PYTHON) -m venv $(@D)
	DS_BUILD_OPS=0 $(@D)/bin/pip install --quiet --no-compile --no-deps --use-pep517 deepspeed==0.20.4
	$(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts --requirement $< --editable .
	$(@D)/bin/pip install --quiet --no-compile --no-deps llamafactory==0.9.5 torchaudio==2.11.1
	rm -f $(@D)/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@

# vLLM's wheel needs CUDA, and the plugin's needs CANN, so both are built from source with no kernels. torchvision goes
# last and alone, so that it chooses no torch. transformers imports it too, also outside `uncann run`: hence vision.pth.
$(VLLM_VENV)/installed: tests/vllm/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade pip
	$(@D)/bin/pip install --quiet --requirement $< --editable .
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.35.0 \
		$(@D)/bin/pip install --quiet --no-build-isolation --no-binary vllm vllm==0.35.0 torch==2.13.0
	SOC_VERSION=ascend950pr_9589 COMPILE_CUSTOM_KERNELS=0 \
		$(@D)/bin/pip install --quiet --no-deps --no-build-isolation --no-binary vllm-ascend vllm-ascend==0.35.0rc1
	$(@D)/bin/pip install --quiet --no-deps torchvision==0.28.0
	echo "import uncann.ascend.vision; uncann.ascend.vision.allow_import()" \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/vision.pth"
	touch $@
