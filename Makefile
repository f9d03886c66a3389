PYTHON ?= python3
VENV ?= .venv
# Most tests wait for timeouts and shaped links, so more of them than there are cores can run at once.
WORKERS ?= 4
BIN := $(VENV)/bin
# Each is PROGRAM:PACKAGE or /FILE:PACKAGE.
CLUSTER_TOOLS := ip:iproute2 nft:nftables ethtool:ethtool
COMPILER := cc:gcc /usr/include/stdio.h:libc6-dev
PEERS := wirefilter:vde-wirefilter vde_switch:vde-switch sshd:openssh-server ssh:openssh-client pdsh:pdsh
TEST_TOOLS := git:git slurmctld:slurm-wlm munged:munge mpirun.openmpi:openmpi-bin mpiexec.mpich:mpich \
  dnsmasq:dnsmasq-base ufw:ufw zsh:zsh fish:fish script:bsdutils promtool:prometheus wine:wine /usr/lib/wine/wine64:wine64

.PHONY: demo test tests-side-by-side tests-alone unit lint benchmarks tools test-tools nccl compiled
.NOTPARALLEL:

demo: NCCL_RELEASES := newest
demo: $(VENV)/.ready tools nccl
	$(BIN)/python -m benchmarks.demo

test: lint $(VENV)/.frameworks tools nccl compiled
	@$(MAKE) --no-print-directory --keep-going tests-side-by-side tests-alone

# pytest exits with 5 where it finds no test, and PYTEST_ARGS may leave none for one of these two.
OR_NONE := $(if $(PYTEST_ARGS),|| [ $$? = 5 ])

tests-side-by-side:
	$(BIN)/pytest -q -m 'not alone' -n $(WORKERS) --dist loadgroup $(PYTEST_ARGS) $(OR_NONE)

tests-alone:
	$(BIN)/pytest -q -m alone $(PYTEST_ARGS) $(OR_NONE)

unit: $(VENV)/.ready
	$(BIN)/pytest -q tests/unit

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: nccl compiled
	@sh tests/support/get-tools.sh $(CLUSTER_TOOLS) $(PEERS) iperf3:iperf3
	$(BIN)/python -m benchmarks $(ONLY)

tools:
	@sh tests/support/get-tools.sh $(CLUSTER_TOOLS)

# The real NCCL runs without a GPU on x86-64 only. Where it cannot be had, whatever needs it says so and is left out.
nccl:
ifeq ($(shell uname -m),x86_64)
	-@sh tests/support/get-tools.sh $(COMPILER) && PYTHON=$(PYTHON) sh tests/support/get-nccl.sh $(NCCL_RELEASES)
endif

# All that some test would skip without. It needs root on Debian, and micromamba.
test-tools: $(VENV)/.ready tools nccl
	sh tests/support/get-tools.sh $(PEERS) $(TEST_TOOLS)
	sh tests/support/get-kernel.sh
	sh tests/support/get-openmpi5.sh
	sh tests/support/get-kubernetes.sh
	sh tests/support/get-apptainer.sh
	sh tests/support/get-windows.sh $(BIN)/python

# As an installed copy is. Where PYTHONDONTWRITEBYTECODE is set, every process would otherwise compile it again.
compiled: $(VENV)/.ready
	$(BIN)/python -m compileall -q netpick

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV) || { echo "Install Python's venv module: sudo apt-get install python3-venv"; exit 1; }
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# These are large, and only the tests need them.
$(VENV)/.frameworks: $(VENV)/.ready
	$(BIN)/pip install --quiet --editable '.[dev,frameworks]'
	touch $@
