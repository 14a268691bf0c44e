.PHONY: build sim gpu-kit

BIN := target/release
SIM_PRELOAD := libgpuslice_sim_preload.so

build:
	cargo build --release --workspace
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

gpu-kit:
	cargo build --release -p gpuslice -p gpuslice-workload
	tests/kit/build
