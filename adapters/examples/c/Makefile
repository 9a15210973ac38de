CC = clang-22
# Debian 12 installs wasi-libc under the target's old name.
TARGET = --target=wasm32-wasi -Wno-deprecated
# Rust ships this linker, as does the WASI SDK.
LINKER ?= $(wildcard $(shell rustc --print sysroot)/lib/rustlib/*/bin/wasm-component-ld)
JSMN_DIR ?= /usr/include
# `-idirafter` searches wasi-libc's headers before the system's, which share a directory with jsmn.
CFLAGS = $(TARGET) -std=c23 -O2 -Wall -Wextra -Werror -isystem bindings \
	-idirafter $(JSMN_DIR)

# Linked without `-O`, which would pass the component to wasm-opt, which reads only core modules.
example.wasm: example.o bindings/adapter.o
	$(CC) $(TARGET) -mexec-model=reactor -fuse-ld=$(LINKER) -Wl,--strip-debug \
		$^ bindings/adapter_component_type.o -o $@

example.o: example.c bindings/adapter.c
	$(CC) $(CFLAGS) -c $< -o $@

bindings/adapter.o: bindings/adapter.c
	$(CC) $(CFLAGS) -w -c $< -o $@

bindings/adapter.c: wit/adapter.wit
	wit-bindgen c --world adapter --out-dir bindings wit

.PHONY: check
check: bindings/adapter.c
	clang-format-22 --dry-run --Werror example.c
	clang-tidy-22 --quiet example.c -- $(CFLAGS)
