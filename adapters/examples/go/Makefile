export GOOS = wasip1
export GOARCH = wasm
ADAPTER = export_assent_adapter_participant

example.wasm: core.wasm
	jco embed $< --wit world -o typed.wasm
	jco new typed.wasm --wasi-reactor -o $@

# The bindings link to the runtime's own allocator, for calls that come before Go has started.
core.wasm: wit_bindings.go $(wildcard $(ADAPTER)/*.go)
	go build -trimpath -buildmode=c-shared -ldflags='-s -checklinkname=0' -o $@

wit_bindings.go: wit/adapter.wit
	wit-bindgen go --world adapter wit

.PHONY: check
check: wit_bindings.go
	! gofmt -d $(ADAPTER) | grep .
	go vet ./$(ADAPTER)
