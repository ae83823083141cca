package handlerhost

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"math/big"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"
)

func TestCalls(t *testing.T) {
	t.Setenv("HANDLER_SERVE_MAX_BODY", "1MiB")
	named := folder(t, map[string]string{"double.py": "def handler(n: int):\n    'Doubles.'\n    return n * 2"})
	onBoth(t, []string{"--handlers", named, "--allow-reuse"}, func(t *testing.T, host *Host) {
		for name, test := range map[string]func(*testing.T, *Host){
			"values": values, "errors": handlerErrors, "bad requests": badRequests, "fields": fields, "paths": paths,
			"logs": logs, "functions": functions, "failing functions": failingFunctions, "cancel": cancelling,
			"map": mapping, "routes": routes, "sessions": sessions, "cells": cells,
		} {
			test := test
			t.Run(name, func(t *testing.T) { test(t, host) })
		}
	})
}

func values(t *testing.T, host *Host) {
	gives(t, host.Run(background, echo, nil), "null")
	gives(t, host.Run(background, echo, "<é>\n"), `"<é>\n"`)
	huge := new(big.Int).Lsh(big.NewInt(1), 100)
	double := asking(Func(func(_ context.Context, input any) (any, error) { return []any{input, huge}, nil }))
	node := Request{Language: "node", Source: "export const handler = (n, context) => context.call('f', n)"}
	node.Functions = double.Functions
	for _, request := range []Request{double, node} {
		var result any
		check(Decode(must(host.Call(background, request, uint64(math.MaxUint64))), &result))
		equal[any](t, result, []any{json.Number("18446744073709551615"), json.Number(huge.String())})
	}
	equal(t, Decode([]byte("1 2"), new(any)) != nil, true)
}

func handlerErrors(t *testing.T, host *Host) {
	source := "def handler(input, context):\n    print('hi')\n    raise context.RetryableError('busy', data=[1])"
	result, err := host.Call(background, python(source), nil)
	failed := fails(t, err, "exception", "RetryableError: busy (line 3)")
	equal(t, []any{result == nil, failed.Retryable, string(failed.Data)}, []any{true, true, "[1]"})
	equal(t, []any{failed.Outcome.Stdout, *failed.Outcome.ExitCode, failed.Outcome.Started}, []any{"hi\n", 1, true})
}

func badRequests(t *testing.T, host *Host) {
	refused := func(request Request, input any, words string) {
		t.Helper()
		request.ID = "mine"
		outcome := host.Run(background, request, input)
		fails(t, outcome.Error, "invalid_request", words)
		equal(t, []any{outcome.ID, outcome.Started}, []any{"mine", false})
	}
	refused(echo, []float64{math.NaN()}, "NaN")
	refused(echo, math.Inf(1), "Inf")
	refused(echo, Secret("x"), "Secret")
	refused(echo, strings.Repeat("a", 1<<20), "more than the 1048576")
	refused(Request{}, 1, "needs Language")
	refused(Request{Path: "a.py", Source: "x"}, 1, "only one")
	refused(Request{Language: "cobol", Source: "x"}, 1, "cobol")
	refused(Request{Handler: "double", TimeoutMs: -1}, 1, "negative")
	refused(Request{Handler: "double", Env: map[string]string{"A": "\xff"}}, 1, "`env`")
	refused(python("x = '\xff'"), 1, "`source`")
	refused(asking(nil), 1, `"f" is nil`)
	gives(t, host.Run(background, echo, 1), "1")
}

func fields(t *testing.T, host *Host) {
	request := Request{
		Language: "python", ID: "mine", Entry: "main", Runtime: "process", NaN: "null", RequireObject: true,
		Source: `import os, rates
def main(n: int):
    print(os.environ["KEY"])
    open("out.bin", "wb").write(open("in.bin", "rb").read()[::-1])
    return {"sum": [n + rates.VAT, os.environ["MODE"], float("nan")]}`,
		Modules: map[string]string{"rates.py": "VAT = 2"}, Files: map[string][]byte{"in.bin": {0, 255}, "empty": nil},
		Env: map[string]string{"MODE": "test"}, Secrets: map[string]Secret{"KEY": "hunter2-hunter2"},
		Typed: Ptr(true), Build: Ptr(false), GraceMs: Ptr(0), MemoryBytes: 256 << 20, Grants: &Grants{},
	}
	outcome := host.Run(background, request, 1)
	gives(t, outcome, `{"sum":[3,"test",null]}`)
	equal(t, []any{outcome.ID, outcome.Files[0].Path, outcome.Files[0].Data}, []any{"mine", "out.bin", []byte{255, 0}})
	equal(t, outcome.Stdout != "" && !strings.Contains(fmt.Sprintf("%+v %#v", outcome, request), "hunter2"), true)
	fails(t, host.Run(background, request, "one").Error, "invalid_request", "")
	request.ReturnFiles = Ptr(false)
	equal(t, host.Run(background, request, 1).Files[0].Data, nil)

	fails(t, host.Run(background, Request{Handler: "double", RequireObject: true}, 1).Error, "invalid_output", "")
	slow := Request{Language: "shell", Source: "sleep 200", TimeoutMs: 50}
	fails(t, host.Run(background, slow, 1).Error, "timeout", "")
	// The name is refused before any registry is asked.
	packages := host.Run(background, Request{Language: "python", Source: echo.Source, Packages: []string{"--x"}}, 1)
	fails(t, packages.Error, "invalid_request", `"--x"`)
	counter := python("seen = []\ndef handler(n):\n    seen.append(n)\n    return len(seen)")
	counter.Reuse = "key"
	waitUntil(t, func() bool { return string(must(host.Call(background, counter, 1))) != "1" })
}

func paths(t *testing.T, host *Host) {
	root := folder(t, map[string]string{
		"handler.py": "from lib.rates import VAT\nimport alias.rates\ndef handler(n): return n + VAT + alias.rates.VAT",
		"handler.js": "exports.handler = () => 'js'", "lib/rates.py": "VAT = 2", "alias": "->lib",
		".git/index": "\xff", "lib/__pycache__/x.pyc": "\xff", "node_modules/x": "\xff", "env/pyvenv.cfg": "\xff",
	})
	gives(t, host.Run(background, Request{Path: root, Language: "python"}, 1), "5")
	gives(t, host.Run(background, Request{Path: filepath.Join(root, "handler.js")}, 1), `"js"`)
	fails(t, host.Run(background, Request{Path: root}, 1).Error, "invalid_request", "handler.js")
	fails(t, host.Run(background, Request{Path: root + "/none.py"}, 1).Error, "invalid_request", "none.py")
}

func logs(t *testing.T, host *Host) {
	// The handler cannot end until its log has been seen, and another call ends while OnLog is busy.
	seen, logged := make(chan struct{}), map[string]string{}
	request := asking(func(context.Context, json.RawMessage) (any, error) { <-seen; return 1, nil })
	request.Source = `import sys
def handler(_, context):
    print("é", flush=True)
    context.call("f", 0)
    print("last", file=sys.stderr)`
	request.OnLog = func(stream, text string) {
		if len(logged) == 0 {
			gives(t, host.Run(background, echo, 2), "2")
			close(seen)
		}
		logged[stream] += text
	}
	gives(t, host.Run(background, request, nil), "null")
	equal(t, logged, map[string]string{"stdout": "é\n", "stderr": "last\n"})
}

func functions(t *testing.T, host *Host) {
	entered, ended := make(chan struct{}), make(chan struct{})
	ctx, cancel := context.WithCancel(background)
	slow := later(ctx, host, asking(func(ctx context.Context, _ json.RawMessage) (any, error) {
		close(entered)
		<-ctx.Done()
		close(ended)
		return nil, ctx.Err()
	}), 1)
	<-entered
	nested := asking(func(ctx context.Context, input json.RawMessage) (any, error) {
		return host.Call(ctx, Request{Handler: "double"}, input)
	})
	gives(t, host.Run(background, nested, 21), "42")
	cancel()
	<-ended
	fails(t, (<-slow).Error, "cancelled", "")
}

func failingFunctions(t *testing.T, host *Host) {
	typedError := &fs.PathError{Op: "open", Path: "x", Err: errors.New("bad")}
	for words, function := range map[string]func() (any, error){
		": no stock":                func() (any, error) { return nil, errors.New("no stock") },
		"fs.PathError: open x: bad": func() (any, error) { return nil, typedError },
		"panic: oh":                 func() (any, error) { panic("oh") },
		"goroutine exited":          func() (any, error) { runtime.Goexit(); return nil, nil },
		"not JSON":                  func() (any, error) { return math.NaN(), nil },
		"the function's result":     func() (any, error) { return strings.Repeat("a", 1<<20), nil },
		"the function's error":      func() (any, error) { return nil, errors.New(strings.Repeat("a", 1<<20)) },
	} {
		request := asking(func(context.Context, json.RawMessage) (any, error) { return function() })
		fails(t, host.Run(background, request, 1).Error, "exception", words)
	}
	typed := asking(Func(func(_ context.Context, n int) (int, error) { return n, nil }))
	fails(t, host.Run(background, typed, "one").Error, "exception", "does not fit")
}

func cancelling(t *testing.T, host *Host) {
	ctx, cancel := context.WithCancel(background)
	outcome, isGone := sleeper(t, ctx, host)
	cancel()
	failed := fails(t, (<-outcome).Error, "cancelled", "")
	equal(t, []any{errors.Is(failed, context.Canceled), failed.Outcome.Stdout}, []any{true, "going\n"})
	waitUntil(t, isGone)
	equal(t, fails(t, host.Run(ctx, echo, 1).Error, "cancelled", "").Outcome.Started, false)

	ctx, cancel = context.WithTimeout(background, 100*time.Millisecond)
	defer cancel()
	_, err := host.Call(ctx, Request{Language: "shell", Source: "sleep 200"}, nil)
	equal(t, errors.Is(err, context.DeadlineExceeded), true)
}

func mapping(t *testing.T, host *Host) {
	// The first call ends last, and none goes on until three are in flight.
	var mu sync.Mutex
	var running, most int
	full, lastSeen := make(chan struct{}), make(chan struct{})
	fill := sync.OnceFunc(func() { close(full) })
	count := func(change int) {
		mu.Lock()
		defer mu.Unlock()
		running += change
		if most = max(most, running); most == 3 {
			fill()
		}
	}
	request := asking(Func(func(_ context.Context, n int) (int, error) {
		count(1)
		defer count(-1)
		<-full
		switch n {
		case 0:
			<-lastSeen
		case 4:
			return 0, errors.New("four")
		case 7:
			close(lastSeen)
		}
		return n * n, nil
	}))
	request.ID = "job"
	outcomes := Map(background, host, request, []int{0, 1, 2, 3, 4, 5, 6, 7}, 3)
	equal(t, []int{len(outcomes), most}, []int{8, 3})
	for n, outcome := range outcomes {
		equal(t, outcome.ID, fmt.Sprint("job-", n))
		if n == 4 {
			fails(t, outcome.Error, "exception", "four")
		} else {
			gives(t, outcome, fmt.Sprint(n*n))
		}
	}
	equal(t, len(Map(background, host, echo, []int{}, 0)), 0)
	fails(t, Map(background, host, echo, []int{1}, -1)[0].Error, "invalid_request", "negative")
	ctx, cancel := context.WithCancel(background)
	cancel()
	fails(t, Map(ctx, host, echo, []int{1, 2}, 0)[1].Error, "cancelled", "")
}

func routes(t *testing.T, host *Host) {
	report := must(host.Check(background, CheckOptions{Languages: []string{"python"}, Runtime: "process"}))
	equal(t, []any{report.OK, report.Checks[1].Name}, []any{true, "python"})
	_, err := host.Check(background, CheckOptions{Languages: []string{"a&b c"}})
	fails(t, err, "invalid_request", "a&b c")
	named := must(host.Handlers(background))
	equal(t, []any{len(named), named[0].Name, named[0].Description}, []any{1, "double", "Doubles."})
}

func sessions(t *testing.T, host *Host) {
	session := host.Session("build")
	_, err := session.Status(background)
	fails(t, err, "invalid_request", "no session")
	equal(t, must(session.Start(background, SessionOptions{Force: true})).Confined, true)
	equal(t, *must(session.Exec(background, Exec{Code: "export A=7; false"})).ExitCode, 1)
	equal(t, must(session.Exec(background, Exec{Code: "read -r b; echo $A$b"})).State, "waiting_for_input")
	must(session.Input(background, Input{Resize: &Size{80, 24}, Seq: 1}))
	must(session.Input(background, Input{Data: []byte("é\n")}))
	waitUntil(t, func() bool { return must(session.Exec(background, Exec{Action: "output"})).State == "done" })
	equal(t, strings.Contains(strings.Join(must(session.Lines(background, -5, 5)).Lines, "\n"), "7é"), true)

	equal(t, must(session.Exec(background, Exec{Code: "sleep 200", WaitMs: Ptr(0)})).State, "running")
	ctx, cancel := context.WithTimeout(background, 50*time.Millisecond)
	defer cancel()
	_, err = session.Exec(ctx, Exec{Action: "output"})
	equal(t, errors.Is(err, context.DeadlineExceeded), true)
	equal(t, must(session.Input(background, Input{Signal: "WINCH"})).Busy, true)
	for _, name := range []string{"", "build/lines", "build?", "build#", ".."} {
		_, err = host.Session(name).Stop(background)
		fails(t, err, "invalid_request", "")
	}
	equal(t, must(host.Sessions(background))[0].State, "running")
	equal(t, must(session.Stop(background)).State, "done")
}

func TestAPrivateHostTakesRelativePaths(t *testing.T) {
	host := open(t, Options{})
	gives(t, host.Run(background, echo, 1), "1")
	root := folder(t, map[string]string{
		"step.py": `def handler(root):
    for path in "a", root + "/out/b":
        open(path, "w").write(open(root + "/in/x").read())`,
		"in/x":     "data",
		"work/old": "",
	})
	defer os.Chdir(must(os.Getwd()))
	check(os.Chdir(root))
	grants := &Grants{Read: []string{"in"}, Write: []string{"out"}}
	gives(t, host.Run(background, Request{Path: "step.py", Workspace: "work", Grants: grants}, root), "null")
	equal(t, string(must(os.ReadFile("work/a")))+string(must(os.ReadFile("out/b"))), "datadata")
	equal(t, grants.Read, []string{"in"})
	empty := Request{Path: "step.py", Grants: &Grants{Write: []string{""}}}
	equal(t, host.Run(background, empty, root).Started, false)
}

func TestDotsInAPathFollowTheLinksBeforeThem(t *testing.T) {
	root := folder(t, map[string]string{
		"real/app/x":         "",
		"real/h/handler.py":  "def handler(_): return 'real'",
		"other/h/handler.py": "def handler(_): return 'other'",
		"other/app":          "->../real/app",
	})
	defer os.Chdir(must(os.Getwd()))
	check(os.Chdir(root + "/other/app"))
	t.Setenv("PWD", root+"/other/app")
	onBoth(t, nil, func(t *testing.T, host *Host) {
		for _, path := range []string{"../h", root + "/other/app/../h"} {
			gives(t, host.Run(background, Request{Path: path}, 1), `"real"`)
		}
	})
}

func TestFoldersThatAServerCannotTake(t *testing.T) {
	t.Setenv("HANDLER_SERVE_MAX_BODY", "1MiB")
	host := openServer(t)
	outside := folder(t, map[string]string{"secret.py": echo.Source})
	for words, files := range map[string]map[string]string{
		"logo.png is not UTF-8":    {"img/logo.png": "\x89PNG"},
		"leak is a link that lead": {"leak": "->" + outside},
		"handler.py is a link":     {"handler.py": "->" + outside + "/secret.py"},
		"up is a link to a folder": {"lib/up": "->.."},
		"cannot follow":            {"broken": "->nowhere"},
		"big.csv, the request is":  {"big.csv": strings.Repeat("a", 1<<20)},
	} {
		if files["handler.py"] == "" {
			files["handler.py"] = echo.Source
		}
		fails(t, host.Run(background, Request{Path: folder(t, files)}, 1).Error, "invalid_request", words)
	}
	fails(t, host.Run(background, Request{Path: outside}, 1).Error, "invalid_request", "no handler.*")
	// An empty core module: that the host finds no fault in the base64 shows that the bytes arrived.
	plugin := folder(t, map[string]string{"handler.wasm": "\x00asm\x01\x00\x00\x00", "notes": "\xff"})
	fails(t, host.Run(background, Request{Path: plugin}, 1).Error, "load", "")
}
