package scriptwrap

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"handler.invalid/handlerhost"
)

// An engine depends on these types exactly.
var (
	_ func(context.Context, Language, string, any) (json.RawMessage, string, int, error) = Execute
	_ func(Language) error                                                               = EnvCheck
)

func use(t *testing.T, options handlerhost.Options) {
	host, err := handlerhost.New(options)
	if err != nil {
		t.Fatal(err)
	}
	SetHost(host)
	t.Cleanup(func() {
		SetHost(nil)
		host.Close()
	})
}

func TestExecute(t *testing.T) {
	for _, test := range []struct {
		language       Language
		source         string
		input          any
		output, stderr string
		exitCode       int
		err            string
	}{
		{"python", "def handler(n): print('hi'); return n + 1", 1 << 62, "4611686018427387905", "", 0, ""},
		{"python", "import sys\ndef handler(n): sys.stderr.write('note'); return n", nil, "null", "note", 0, ""},
		{"node", "module.exports = { handler: (n) => [n, NaN] }", "a", `["a",null]`, "", 0, ""},
		{"python", "def handler(_): raise ValueError('no stock')", 1, "", "ValueError: no stock", 1, "no stock"},
		{"node", "exports.handler = () => { throw new Error('no stock') }", 1, "", "no stock", 1, "no stock"},
		{"python", "def handler(:", 1, "", "SyntaxError", 1, "load"},
		{"python", "x = 1", 1, "", "handler", 1, "load"},
		{"python", "def handler(_): return {1}", 1, "", "set", 1, "set"},
		{"node", "exports.handler = () => process.exit(3)", 1, "", "", 3, "exited"},
		{"python", "def handler(n): return n", math.NaN(), "", "", -1, "NaN"},
		{"shell", "echo 1", 1, "", "", -1, "unsupported language: shell"},
		{"", "", 1, "", "", -1, "unsupported language"},
	} {
		output, stderr, exitCode, err := Execute(context.Background(), test.language, test.source, test.input)
		if string(output) != test.output || exitCode != test.exitCode ||
			(stderr == "") != (test.stderr == "") || !strings.Contains(stderr, test.stderr) ||
			(err == nil) != (test.err == "") || err != nil && !strings.Contains(err.Error(), test.err) {
			t.Errorf("%s\ngave %s, %q, %d, %v", test.source, output, stderr, exitCode, err)
		}
	}
}

func TestAContextThatEnds(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	output, _, exitCode, err := Execute(ctx, LanguagePython, "import time\ndef handler(_): time.sleep(200)", nil)
	if output != nil || exitCode != -1 || !errors.Is(err, context.DeadlineExceeded) {
		t.Fatal(output, exitCode, err)
	}
}

func TestEnvCheck(t *testing.T) {
	if err := errors.Join(EnvCheck(LanguagePython), EnvCheck(LanguageNode), EnvCheck("cobol")); err != nil {
		t.Fatal(err)
	}
	missing := filepath.Join(t.TempDir(), "missing")
	for _, options := range []handlerhost.Options{{Flags: []string{"--node", missing}}, {Binary: missing}} {
		use(t, options)
		if err := EnvCheck(LanguageNode); err == nil || !strings.Contains(err.Error(), missing) {
			t.Fatal(err)
		}
	}
}

func TestGrants(t *testing.T) {
	path := filepath.Join(t.TempDir(), "data")
	if err := os.WriteFile(path, []byte("kept"), 0o644); err != nil {
		t.Fatal(err)
	}
	const read = "def handler(path): return open(path).read()"
	if output, _, _, err := Execute(context.Background(), LanguagePython, read, path); err == nil {
		t.Fatalf("read %s with no grant", output)
	}
	use(t, handlerhost.Options{Flags: []string{"--read", path}})
	if output, _, _, err := Execute(context.Background(), LanguagePython, read, path); string(output) != `"kept"` {
		t.Fatal(output, err)
	}
}
