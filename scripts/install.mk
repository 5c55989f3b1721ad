# make install, make uninstall and make deb. The daemon finds its agent from BINDIR, so the two move together.
.PHONY: install uninstall man deb

VERSION    := $(shell sed -n 's/^.define GPURDMA_VERSION "\(.*\)"/\1/p' proto/basics.h)
PREFIX     ?= /usr/local
BINDIR     ?= $(PREFIX)/bin
LIBDIR     ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR    ?= $(PREFIX)/share
SYSCONFDIR ?= /etc
UNITDIR    ?= $(PREFIX)/lib/systemd/system

MAN_PAGES := $(patsubst docs/man/%.scd,$(BUILD)/man/%,$(wildcard docs/man/*.scd))
man: $(MAN_PAGES)
$(BUILD)/man/%: docs/man/%.scd systemd/gpurdmad.conf scripts/settings-to-man
	@mkdir -p $(@D) && echo "  MAN  $<"
	@scripts/settings-to-man systemd/gpurdmad.conf $< | scdoc >$@

INSTALL_FILES = $(foreach name,BUILD VERSION DESTDIR PREFIX BINDIR LIBDIR INCLUDEDIR DATADIR SYSCONFDIR UNITDIR, \
                $(name)='$($(name))') SONAME=$(LIBGPURDMA_SONAME) scripts/install-files

install: all man
	@$(INSTALL_FILES) install

uninstall:
	@$(INSTALL_FILES) uninstall

# Packs what is built. Debian's tools work in a folder of their own, and leave the packages in $(BUILD)/deb.
deb:
	@scripts/install-deps build packages
	@$(MAKE) $(SUBMAKE_FLAGS) all man
	@rm -rf $(BUILD)/deb && mkdir -p $(BUILD)/deb/work && cp -R debian $(BUILD)/deb/work/
	@cd $(BUILD)/deb/work && MAKEFLAGS= GPURDMA_SOURCE='$(CURDIR)' GPURDMA_BUILD='$(BUILD)' \
	    DEB_BUILD_OPTIONS="nocheck $$DEB_BUILD_OPTIONS" DEB_RULES_REQUIRES_ROOT=no debian/rules binary
	@rm -rf $(BUILD)/deb/work && ls $(BUILD)/deb/*.deb
