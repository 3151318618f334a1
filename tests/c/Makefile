# Builds each folder here, together with support/, into target/tests/<folder>.
#
#   make -C tests/c            every suite
#   make -C tests/c SUITE      one suite
#
# A folder's optional rules.mk may set, for its own program or for a variant of it:
#
#   VARIANTS += NAME:FOLDER    also build FOLDER's sources as the program NAME
#   NAME_CFLAGS = ...          added when compiling, support/ included
#   NAME_LDLIBS = ...          added when linking
#   NAME_DEPS = ...            files that must exist before linking

ROOT := $(abspath ../..)
OUT ?= $(ROOT)/target/tests
CFLAGS ?= -O1 -g
BASE_CFLAGS := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread -I. -I$(ROOT)/include

SUITES := $(filter-out support,$(patsubst %/,%,$(sort $(dir $(wildcard */*.c)))))
VARIANTS :=

.PHONY: all clean
all:

include $(wildcard */rules.mk)

# program NAME,FOLDER
define program
$(1)_OBJECTS := $$(patsubst %.c,$(OUT)/objects/$(1)/%.o,$$(wildcard $(2)/*.c support/*.c))

.PHONY: $(1)
all: $(1)
$(1): $(OUT)/$(1)

$(OUT)/$(1): $$($(1)_OBJECTS) $$($(1)_DEPS)
	$$(CC) -pthread $$(LDFLAGS) -o $$@ $$($(1)_OBJECTS) $$($(1)_LDLIBS) -ldl

$(OUT)/objects/$(1)/%.o: %.c Makefile $$(wildcard $(2)/rules.mk)
	@mkdir -p $$(@D)
	$$(CC) $$(BASE_CFLAGS) $$(CFLAGS) $$($(1)_CFLAGS) -MMD -MP -c -o $$@ $$<

-include $$($(1)_OBJECTS:.o=.d)
endef

$(foreach suite,$(SUITES),$(eval $(call program,$(suite),$(suite))))
$(foreach variant,$(VARIANTS),$(eval $(call program,$(firstword $(subst :, ,$(variant))),$(lastword $(subst :, ,$(variant))))))

clean:
	rm -rf $(OUT)
