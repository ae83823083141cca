package handlerhost

// The tests need `handler`, Python and Node on PATH. tests/e2e/test_client_go.py runs them.

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

const token = "a-token-that-only-the-tests-know"

var (
	background = context.Background()
	echo       = python("def handler(input): return input")
)

func python(source string) Request { return Request{Language: "python", Source: source} }

// asking is a handler that passes its input to this function.
func asking(function Function) Request {
	request := python("def handler(input, context): return context.call('f', input)")
	request.Functions = map[string]Function{"f": function}
	return request
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func gives(t *testing.T, outcome *Outcome, want string) {
	t.Helper()
	if !outcome.OK || string(outcome.Output) != want {
		t.Fatalf("got %s and the error %v, want %s", outcome.Output, outcome.Error, want)
	}
}

func fails(t *testing.T, err error, kind, words string) *Error {
	t.Helper()
	var failed *Error
	if !errors.As(err, &failed) || failed == nil || failed.Kind != kind || !strings.Contains(failed.Error(), words) {
		t.Fatalf("got %v, want %s with %q", err, kind, words)
	}
	if failed.Outcome.OK || failed.Outcome.Error != failed {
		t.Fatalf("the error and its outcome disagree: %+v", failed.Outcome)
	}
	return failed
}

func unavailable(t *testing.T, outcome *Outcome, words string, retryable, started bool) {
	t.Helper()
	failed := fails(t, outcome.Error, "unavailable", words)
	equal(t, [2]bool{failed.Retryable, outcome.Started}, [2]bool{retryable, started})
}

func waitUntil(t *testing.T, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("still waiting after a minute")
		}
	}
}

func later(ctx context.Context, host *Host, request Request, input any) <-chan *Outcome {
	outcome := make(chan *Outcome, 1)
	go func() { outcome <- host.Run(ctx, request, input) }()
	return outcome
}

// sleeper starts a call that has a child process, and gives its outcome and a way to tell whether that child lives.
func sleeper(t *testing.T, ctx context.Context, host *Host) (<-chan *Outcome, func() bool) {
	seconds := fmt.Sprintf("200.%d", rand.Int63())
	isGone := func() bool {
		for _, path := range must(filepath.Glob("/proc/[0-9]*/cmdline")) {
			if line, _ := os.ReadFile(path); bytes.Contains(line, []byte(seconds)) {
				return false
			}
		}
		return true
	}
	source := "import subprocess\ndef handler(n):\n    print('going', flush=True)\n    subprocess.run(['sleep', n])"
	outcome := later(ctx, host, python(source), seconds)
	waitUntil(t, func() bool { return !isGone() })
	return outcome, isGone
}

// folder makes files. A value that starts with "->" makes a link.
func folder(t *testing.T, files map[string]string) string {
	root := t.TempDir()
	for name, text := range files {
		path := filepath.Join(root, name)
		check(os.MkdirAll(filepath.Dir(path), 0o755))
		if target, isLink := strings.CutPrefix(text, "->"); isLink {
			check(os.Symlink(target, path))
		} else {
			check(os.WriteFile(path, []byte(text), 0o755))
		}
	}
	return root
}

func script(t *testing.T, text string) string {
	return filepath.Join(folder(t, map[string]string{"program": "#!/bin/sh\n" + text}), "program")
}

func open(t *testing.T, options Options) *Host {
	host := must(New(options))
	t.Cleanup(func() { host.Close() })
	return host
}

// serve starts a real server, and gives its address.
func serve(t *testing.T, listen string, flags ...string) (string, *os.Process) {
	return serveFrom(t, t.TempDir(), listen, flags...)
}

func serveFrom(t *testing.T, data, listen string, flags ...string) (string, *os.Process) {
	command := exec.Command("handler", append([]string{"serve", "--listen", listen, "--data", data}, flags...)...)
	command.Env = append(os.Environ(), "HANDLER_TOKEN="+token)
	log := must(os.Create(filepath.Join(data, "log")))
	defer log.Close()
	command.Stderr = log
	check(command.Start())
	t.Cleanup(func() {
		command.Process.Signal(os.Interrupt)
		command.Wait()
	})
	var entry struct{ Message, Address string }
	waitUntil(t, func() bool {
		for _, line := range bytes.Split(must(os.ReadFile(log.Name())), []byte("\n")) {
			if json.Unmarshal(line, &entry) == nil && entry.Message == "listening" {
				return true
			}
		}
		return false
	})
	return entry.Address, command.Process
}

func openServer(t *testing.T, flags ...string) *Host {
	address, _ := serve(t, "127.0.0.1:0", flags...)
	return open(t, Options{URL: "http://" + address, Token: token})
}

// onBoth runs a test on a private host and on a server.
func onBoth(t *testing.T, flags []string, test func(*testing.T, *Host)) {
	t.Run("private", func(t *testing.T) { test(t, open(t, Options{Flags: flags})) })
	t.Run("server", func(t *testing.T) { test(t, openServer(t, flags...)) })
}

func shorten(t *testing.T, limit *time.Duration, to time.Duration) {
	before := *limit
	*limit = to
	t.Cleanup(func() { *limit = before })
}
