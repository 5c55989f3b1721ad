# Programs on Open MPI: the collectives' peer in benchmarks, and their reference in a test. Open MPI does not run
# clean under the sanitizers.
MPI_LDLIBS := $(shell pkg-config --libs ompi-c 2>/dev/null)
ifneq ($(MPI_LDLIBS),)
$(BUILD)/obj/tests/mpi/%: ALL_CPPFLAGS += $(patsubst -I%,-isystem %,$(shell pkg-config --cflags ompi-c))

$(BUILD)/tests/mpi_timer $(BUILD)/tests/mpi_comparer: $(BUILD)/tests/%: $(BUILD)/obj/tests/mpi/%.o $(LIBGPURDMA)
	$(call link,$(LINK_GPURDMA) $(MPI_LDLIBS))

$(BUILD)/tests/bench: | $(BUILD)/tests/mpi_timer
$(BUILD)/tests/group_programs_test: | $(if $(SANITIZE),,$(BUILD)/tests/mpi_comparer)
endif
