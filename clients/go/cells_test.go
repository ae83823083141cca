package handlerhost

import (
	"context"
	"errors"
	"testing"
)

func cells(t *testing.T, host *Host) {
	session := host.Session("cells")
	var printed string
	var shown []Display
	reply := must(session.Cell(background, Cell{
		Code:      "class P:\n    def _repr_png_(self): return b'\\x89PNG'\nn = 2 ** 70\nprint('out')\nP()",
		OnLog:     func(_, text string) { printed += text },
		OnDisplay: func(display Display) { shown = append(shown, display) },
	}))
	equal(t, shown, reply.Displays)
	equal(t, printed+string(shown[0].PNG()), "out\n\x89PNG")

	ctx, cancel := context.WithCancel(background)
	defer cancel()
	stop := Func(func(ctx context.Context, _ any) (any, error) { cancel(); return nil, ctx.Err() })
	reply = must(session.Cell(ctx, Cell{Code: "stop()\nn = 0", Functions: map[string]Function{"stop": stop}}))
	equal(t, errors.Is(fails(t, reply.Error, "cancelled", "interrupted"), context.Canceled), true)
	equal(t, string(must(session.Cell(background, Cell{Code: "n"})).Value), "1180591620717411303424")

	second := make(chan struct{})
	meet := Func(func(_ context.Context, n int) (int, error) {
		if n == 2 {
			close(second)
		}
		<-second
		return 10 * n, nil
	})
	const threads = "import concurrent.futures as c\nlist(c.ThreadPoolExecutor(2).map(f, [1, 2]))"
	both := Cell{Code: threads, TimeoutMs: 60_000, Functions: map[string]Function{"f": meet}}
	equal(t, string(must(session.Cell(background, both)).Value), "[10,20]")

	_, err := session.Cell(background, Cell{Language: "shell", Code: "true"})
	fails(t, err, "invalid_request", "cannot be in shell")
	must(session.Stop(background))
}

func TestAHostWithoutCells(t *testing.T) {
	const refusal = `{"ok":false,"error":{"kind":"invalid_request","message":"does not know the frame \"cell\""}}`
	host := pretend(t, wire("hello", 0, `{"protocol":1,"max_length":999}`), wire("outcome", 1, refusal))
	_, err := host.Session("a").Cell(background, Cell{Code: "1"})
	fails(t, err, "unavailable", "too old to run cells")
}
