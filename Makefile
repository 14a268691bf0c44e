.PHONY: build sim agent last-release dist image gpu-kit demo test lint

SHELL := bash
# Debian keeps runc in /usr/sbin.
export PATH := $(PATH):/usr/sbin:/sbin
export PYTHONDONTWRITEBYTECODE := 1

# Containers need root. With `make test AS_ROOT=`, the tests that start one are skipped instead.
ifneq ($(shell id -u),0)
AS_ROOT ?= $(if $(shell command -v sudo),sudo --preserve-env env "PATH=$(PATH)")
endif

# The suites mostly wait, so one worker more than there are cores keeps the cores busy.
PYTEST_FLAGS ?= -n $(shell n=$$(nproc); echo $$((n < 8 ? n + 1 : 8))) --dist loadgroup

BIN := target/release
VENV := target/venv/bin
SIM_PRELOAD := libgpuslice_sim_preload.so

# The agent is built apart: only Kubernetes needs its large client, which also changes the features of shared crates.
LINTED := --release --workspace --exclude gpuslice-agent
# Only `cargo fuzz` builds the fuzz targets so that they can run.
MOST := $(LINTED) --exclude gpuslice-fuzz
AGENT := --profile quick -p gpuslice-agent

build:
	cargo build $(MOST)
	@$(MAKE) --no-print-directory sim

# The preloaded part of the stand-in kernel links no library, so that it loads in any image with glibc.
sim:
	cargo rustc -p gpuslice-sim-preload --profile limiter --crate-type cdylib -- -C link-arg=-nostdlib
	install -C target/limiter/$(SIM_PRELOAD) $(BIN)/
	@grep -qsF '"$(CURDIR)/target/sim/' target/sim/config.toml || rm -rf target/sim
	@$(MAKE) --no-print-directory --silent target/sim/config.toml

# Containers may be running on this machine, so it is made anew only when the driver, or the checkout's path, changes.
target/sim/config.toml: $(addprefix $(BIN)/,gpuslice-sim gpuslice-sim-smi libsim_cuda.so libsim_nvml.so $(SIM_PRELOAD))
	rm -rf target/sim
	$(BIN)/gpuslice-sim new target/sim

agent:
	cargo build $(AGENT)

last-release:
	tests/last-release.sh

dist:
	tests/install-deps.sh dist
	packaging/dist.sh

image: dist
	cargo build --release --locked -p gpuslice-agent
	packaging/image.sh target/dist target/old-glibc/bin $(BIN)/gpuslice-agent

gpu-kit:
	tests/install-deps.sh gpu-kit
	cargo build --release -p gpuslice -p gpuslice-workload
	tests/kit/build

demo:
	tests/install-deps.sh demo
	@$(MAKE) --no-print-directory build
	$(AS_ROOT) python3 tests/demo.py

# pytest ends with each test that it skipped, and why. Where CI is set, only a skip that a mark foretold passes.
test:
	tests/install-deps.sh test
	@$(MAKE) --no-print-directory build agent
	@$(MAKE) --no-print-directory lint
	@$(MAKE) --no-print-directory last-release
	cargo test $(MOST) --quiet
	cargo test $(AGENT) --quiet
	$(AS_ROOT) $(VENV)/pytest -q -p no:cacheprovider $(PYTEST_FLAGS) tests/suites

lint:
	tests/install-deps.sh lint
	cargo fmt --all --check
	target/cargo-deny/bin/cargo-deny --locked check licenses bans
	cargo clippy $(LINTED) --no-default-features --all-targets -- -D warnings
	cargo clippy $(AGENT) --all-targets -- -D warnings
	cargo clippy -p gpuslice-limiter --features preload --profile limiter -- -D warnings
	cargo clippy -p gpuslice-sim-preload --profile limiter -- -D warnings
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	grep -rlIZE '^#!/(usr/)?bin/(env )?(ba)?sh' --exclude-dir={.git,target} --exclude='*.'{md,py,rs} . | xargs -0 shellcheck
