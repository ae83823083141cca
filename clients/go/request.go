package handlerhost

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
	"unicode/utf8"
)

// A Request names a handler and says how to run it. It has Language and Source, or Path, or Handler.
// A field that is left at its zero value takes the host's default.
type Request struct {
	// Language is "python", "node", "typescript", "shell" or "wasm". With Path it is optional.
	Language string
	// Source is the handler's text, or a plugin in base64.
	Source string
	// Path is a file or a folder on this machine.
	Path string
	// Handler is the name of one of the host's own handlers.
	Handler string

	// ID must be unique among the calls in flight.
	ID string
	// Runtime is "process" or "wasi".
	Runtime string
	// Style is the calling convention, such as "plain" or "lambda".
	Style string
	// Entry is the function to call.
	Entry string
	// Typed says whether the input is checked against the handler's schema, and built into its annotated type.
	Typed *bool
	// RequireObject makes any other result an "invalid_output" error.
	RequireObject bool
	// NaN is "null" to turn NaN and infinity in the result into null.
	NaN string
	// Reuse is a key under which calls with the same source and policy may share a process.
	Reuse string

	// Labels are your own tags, for the call's log line, span and history.
	Labels map[string]string
	// Traceparent and Tracestate are the W3C Trace Context that makes the call part of your trace.
	Traceparent string
	Tracestate  string

	TimeoutMs int
	// CPUMs limits the processor time of the call's threads and processes together.
	CPUMs int
	// GraceMs is the time between SIGTERM and the kill, after a cancel or a timeout.
	GraceMs     *int
	MemoryBytes int64

	// Modules are files beside the handler: their text, by relative path.
	Modules map[string]string
	// Packages add to those that the source declares.
	Packages []string
	// Build says whether packages may run their build and install scripts.
	Build *bool

	// Grants replace the host's own.
	Grants *Grants
	// Workspace is a writable folder that becomes the working directory.
	Workspace string
	Env       map[string]string
	// Secrets are environment variables whose values are masked in logs and errors.
	Secrets map[string]Secret
	// Files are written to the scratch folder.
	Files map[string][]byte
	// ReturnFiles says whether the outcome's files have their Data. The default is true.
	ReturnFiles *bool

	// Functions are what the handler can reach with context.call(name, input).
	Functions map[string]Function
	// OnLog gets each piece of "stdout" or "stderr" as it is written, in the goroutine that waits for the call.
	OnLog func(stream, text string)
}

// Grants are what a handler may reach. With a server, the paths are absolute ones on its machine.
type Grants struct {
	Read  []string
	Write []string
	Net   []string
}

// prepared is a request in its wire form, ready for any number of inputs.
type prepared struct {
	fields    map[string]any
	path      string
	listeners listeners
}

func (h *Host) prepare(ctx context.Context, request Request) (*prepared, *Error) {
	return h.prepareWith(ctx, request, h.isPrivate)
}

// prepareWith reads the request's Path, unless sendsPath leaves that to the host.
func (h *Host) prepareWith(ctx context.Context, request Request, sendsPath bool) (*prepared, *Error) {
	if err := request.check(); err != nil {
		return nil, invalid(err)
	}
	var err error
	if h.isPrivate {
		err = request.makeAbsolute()
	}
	if err == nil && !sendsPath && request.Path != "" {
		// The server's limit bounds how much is read.
		connection, refused := h.connect(ctx)
		if refused != nil {
			return nil, refused
		}
		err = request.readPath(connection.maxLength)
	}
	if err != nil {
		return nil, invalid(err)
	}
	fields, err := request.fields()
	if err != nil {
		return nil, invalid(err)
	}
	call := &prepared{fields, request.Path, listeners{functions: maps.Clone(request.Functions), onLog: request.OnLog}}
	if request.GraceMs != nil {
		call.listeners.grace = time.Duration(*request.GraceMs) * time.Millisecond
	}
	return call, nil
}

func (p *prepared) encode(id string, input any) ([]byte, error) {
	fields := maps.Clone(p.fields)
	fields["input"] = input
	put(fields, "id", id)
	run := map[string]any{"request": fields}
	put(run, "path", p.path)
	put(run, "logs", p.listeners.onLog != nil)
	payload, err := encode(run)
	if err != nil {
		return nil, fmt.Errorf("the input is not JSON: %w", err)
	}
	return payload, nil
}

func (r *Request) check() error {
	switch {
	case r.Path != "" && (r.Source != "" || r.Handler != ""), r.Source != "" && r.Handler != "":
		return errors.New("a request has only one of Source, Path and Handler")
	case r.Path == "" && r.Handler == "" && r.Language == "":
		return errors.New("a request needs Language and Source, or Path, or Handler")
	case r.TimeoutMs < 0, r.CPUMs < 0, r.MemoryBytes < 0, r.GraceMs != nil && *r.GraceMs < 0:
		return errors.New("TimeoutMs, CPUMs, GraceMs and MemoryBytes must not be negative")
	}
	for name, function := range r.Functions {
		if function == nil {
			return fmt.Errorf("the function %q is nil", name)
		}
	}
	return nil
}

// makeAbsolute fixes the paths now, as a private host keeps the working directory in which it was started.
func (r *Request) makeAbsolute() error {
	var errs []error
	absolute := func(path string) string {
		// An empty path stays empty, for it must not come to mean the working directory.
		if path == "" {
			return path
		}
		path, err := absolutePath(path)
		errs = append(errs, err)
		return path
	}
	each := func(paths []string) (changed []string) {
		for _, path := range paths {
			changed = append(changed, absolute(path))
		}
		return changed
	}
	r.Path, r.Workspace = absolute(r.Path), absolute(r.Workspace)
	if r.Grants != nil {
		r.Grants = &Grants{each(r.Grants.Read), each(r.Grants.Write), r.Grants.Net}
	}
	return errors.Join(errs...)
}

// fields leaves out what is not set, so that an older host refuses only the fields that are really used.
func (r *Request) fields() (map[string]any, error) {
	fields := map[string]any{}
	if r.Path == "" && r.Handler == "" {
		fields["source"] = r.Source
	}
	put(fields, "language", r.Language)
	put(fields, "handler", r.Handler)
	put(fields, "runtime", r.Runtime)
	put(fields, "style", r.Style)
	put(fields, "entry", r.Entry)
	put(fields, "typed", r.Typed)
	put(fields, "require_object", r.RequireObject)
	put(fields, "nan", r.NaN)
	put(fields, "reuse", r.Reuse)
	put(fields, "traceparent", r.Traceparent)
	put(fields, "tracestate", r.Tracestate)
	put(fields, "timeout_ms", r.TimeoutMs)
	put(fields, "cpu_ms", r.CPUMs)
	put(fields, "grace_ms", r.GraceMs)
	put(fields, "memory_bytes", r.MemoryBytes)
	put(fields, "build", r.Build)
	put(fields, "workspace", r.Workspace)
	put(fields, "return_files", r.ReturnFiles)
	putList(fields, "packages", r.Packages)
	putMap(fields, "modules", r.Modules, func(text string) string { return text })
	putMap(fields, "labels", r.Labels, func(text string) string { return text })
	putMap(fields, "env", r.Env, func(text string) string { return text })
	putMap(fields, "secrets", r.Secrets, func(secret Secret) string { return string(secret) })
	putMap(fields, "files", r.Files, base64.StdEncoding.EncodeToString)
	var functions []string
	for name := range r.Functions {
		functions = append(functions, name)
	}
	putList(fields, "functions", functions)
	if r.Grants != nil {
		grants := map[string]any{}
		putList(grants, "read", r.Grants.Read)
		putList(grants, "write", r.Grants.Write)
		putList(grants, "net", r.Grants.Net)
		fields["grants"] = grants
	}
	if !isText(r.Path) {
		return nil, fmt.Errorf("the path %q is not UTF-8", r.Path)
	}
	return fields, checkText(fields)
}

func put[T comparable](fields map[string]any, name string, value T) {
	var zero T
	if value != zero {
		fields[name] = value
	}
}

func putList(fields map[string]any, name string, values []string) {
	if len(values) > 0 {
		fields[name] = values
	}
}

func putMap[T any](fields map[string]any, name string, values map[string]T, toText func(T) string) {
	if len(values) == 0 {
		return
	}
	texts := make(map[string]any, len(values))
	for key, value := range values {
		texts[key] = toText(value)
	}
	fields[name] = texts
}

// checkText refuses bytes that are not UTF-8, which encoding/json would silently replace.
func checkText(fields map[string]any) error {
	for name, value := range fields {
		if !isText(value) {
			return fmt.Errorf("`%s` holds bytes that are not UTF-8", name)
		}
	}
	return nil
}

func isText(value any) bool {
	switch value := value.(type) {
	case string:
		return utf8.ValidString(value)
	case []string:
		return !slices.ContainsFunc(value, func(item string) bool { return !isText(item) })
	case map[string]any:
		for key, item := range value {
			if !isText(key) || !isText(item) {
				return false
			}
		}
	}
	return true
}
