package handlerhost

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

const hello = `{"protocol":1,"version":"9.0.0","max_length":100000000,"new":true}`

func wire(tag string, id int, payload string) string {
	return fmt.Sprintf("%s %d %d\n%s", tag, id, len(payload), payload)
}

// watched is a private host, with a way to list the ids of the processes that it has started.
func watched(t *testing.T) (*Host, func() []int) {
	binary := script(t, `echo $$ >>"$0.pids"; exec handler "$@"`)
	return open(t, Options{Binary: binary}), func() (pids []int) {
		for _, word := range strings.Fields(string(must(os.ReadFile(binary + ".pids")))) {
			pids = append(pids, must(strconv.Atoi(word)))
		}
		return pids
	}
}

// pretend is a server that does what no real one of this version would: it greets so, and answers one frame so.
func pretend(t *testing.T, greeting, answer string) *Host {
	server := httptest.NewServer(http.HandlerFunc(func(response http.ResponseWriter, _ *http.Request) {
		socket, _, err := http.NewResponseController(response).Hijack()
		check(err)
		defer socket.Close()
		io.WriteString(socket, "HTTP/1.1 101 Switching Protocols\r\n\r\n"+greeting)
		readFrame(bufio.NewReader(socket))
		io.WriteString(socket, answer)
		io.Copy(io.Discard, socket)
	}))
	t.Cleanup(server.Close)
	return open(t, Options{URL: server.URL})
}

func TestAPrivateHostStartsOnceAndAgainAfterItDies(t *testing.T) {
	host, pids := watched(t)
	for n, outcome := range Map(background, host, echo, []int{0, 1, 2, 3}, 0) {
		gives(t, outcome, fmt.Sprint(n))
	}
	first := pids()[0]
	equal(t, must(syscall.Getpgid(first)), first)
	isLost := func(name string) bool { return must(host.Session(name).Cell(background, Cell{Code: "1"})).StateLost }
	equal(t, []bool{isLost("kept"), isLost("stopped")}, []bool{false, false})
	must(host.Session("stopped").Stop(background))
	outcome, isGone := sleeper(t, background, host)
	check(syscall.Kill(first, syscall.SIGKILL))
	unavailable(t, <-outcome, "killed", true, true)
	gives(t, host.Run(background, echo, 1), "1")
	equal(t, []bool{isLost("kept"), isLost("kept"), isLost("stopped")}, []bool{true, false, false})
	equal(t, len(pids()), 2)
	waitUntil(t, isGone)
}

func TestCloseEndsEverything(t *testing.T) {
	before := runtime.NumGoroutine()
	host, pids := watched(t)
	outcome, isGone := sleeper(t, background, host)
	check(host.Close())
	equal(t, syscall.Kill(pids()[0], 0), error(syscall.ESRCH))
	equal(t, fails(t, (<-outcome).Error, "cancelled", "closed").Outcome.Started, true)
	unavailable(t, host.Run(background, echo, 1), "closed", false, false)
	waitUntil(t, func() bool { return isGone() && runtime.NumGoroutine() <= before })
}

func TestACancelDoesNotWaitForAFrozenHost(t *testing.T) {
	shorten(t, &cancelTime, 50*time.Millisecond)
	host, pids := watched(t)
	gives(t, host.Run(background, echo, 1), "1")
	check(syscall.Kill(pids()[0], syscall.SIGSTOP))
	// The first fills the socket, and the second cannot be sent.
	for _, input := range []string{strings.Repeat("a", 4<<20), ""} {
		ctx, cancel := context.WithTimeout(background, 200*time.Millisecond)
		defer cancel()
		_, err := host.Call(ctx, echo, input)
		equal(t, errors.Is(err, context.DeadlineExceeded), true)
	}
	check(syscall.Kill(pids()[0], syscall.SIGCONT))
	gives(t, host.Run(background, echo, 2), "2")
}

func TestAPanicInOnLogCancelsTheCall(t *testing.T) {
	host := open(t, Options{})
	request := Request{Language: "python", ID: "mine", OnLog: func(string, string) { panic("oh") }}
	request.Source = "import time\ndef handler(n):\n    print(n, flush=True)\n    time.sleep(200)"
	func() {
		defer func() { equal(t, recover(), "oh") }()
		host.Run(background, request, 1)
	}()
	// The id is free once that call has ended.
	request.Source, request.OnLog = echo.Source, nil
	waitUntil(t, func() bool { return host.Run(background, request, 1).OK })
}

func TestAPrivateHostThatCannotStart(t *testing.T) {
	for words, options := range map[string]Options{
		"option Binary":  {Binary: filepath.Join(t.TempDir(), "none")},
		"--no-such-flag": {Flags: []string{"--no-such-flag"}},
		"too old":        {Binary: script(t, `echo "error: unexpected argument '--private' found" >&2; exit 2`)},
		"does not speak": {Binary: script(t, "echo hi >&0")},
	} {
		unavailable(t, open(t, options).Run(background, echo, 1), words, false, false)
	}
}

func TestADrainLetsCallsFinishWhileNewOnesGoElsewhere(t *testing.T) {
	address, old := serve(t, "127.0.0.1:0")
	host := open(t, Options{URL: "http://" + address, Token: token})
	entered, release := make(chan struct{}), make(chan struct{})
	held := later(background, host, asking(func(context.Context, json.RawMessage) (any, error) {
		close(entered)
		<-release
		return "finished", nil
	}), nil)
	<-entered
	check(old.Signal(syscall.SIGTERM))
	var refused *Outcome
	waitUntil(t, func() bool {
		refused = host.Run(background, echo, 1)
		return !refused.OK && errors.Is(refused.Error, syscall.ECONNREFUSED)
	})
	unavailable(t, refused, "refused", true, false)
	_, fresh := serve(t, address)
	gives(t, host.Run(background, echo, 2), "2")
	close(release)
	gives(t, <-held, `"finished"`)

	outcome, _ := sleeper(t, background, host)
	check(fresh.Kill())
	unavailable(t, <-outcome, "was lost", true, true)
}

func TestFormsOfURL(t *testing.T) {
	// The path of a socket must be short.
	sockets := must(os.MkdirTemp("", "go"))
	t.Cleanup(func() { os.RemoveAll(sockets) })
	unix, _ := serve(t, "unix:"+filepath.Join(sockets, "a b?#"))
	gives(t, open(t, Options{URL: unix, Token: token}).Run(background, echo, 1), "1")

	address, _ := serve(t, "127.0.0.1:0")
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	front := httptest.NewUnstartedServer(http.StripPrefix("/a b", proxy))
	front.EnableHTTP2, front.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	front.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	front.StartTLS()
	t.Cleanup(front.Close)
	trusting := front.Client().Transport.(*http.Transport).TLSClientConfig
	run := func(options Options) *Outcome { return open(t, options).Run(background, echo, 1) }
	gives(t, run(Options{URL: front.URL + "/a%20b/", Token: token, TLS: trusting}), "1")
	unavailable(t, run(Options{URL: front.URL + "/a%20b", Token: token}), "certificate", false, false)
	unavailable(t, run(Options{URL: front.URL, Token: token, TLS: trusting}), "too old", false, false)

	options := Options{URL: "http://" + address, Token: "hunter2"}
	wrong := fails(t, run(options).Error, "denied", "token")
	equal(t, []bool{wrong.Retryable, wrong.Outcome.Started}, []bool{false, false})
	shown := fmt.Sprintf("%v %+v %#v %#v %q", wrong, options, options, open(t, options), options.Token)
	equal(t, strings.Contains(shown, "hunter2"), false)
}

func TestBadOptions(t *testing.T) {
	for _, options := range []Options{
		{Token: "hunter2"}, {URL: "localhost:1"}, {URL: "http://"}, {URL: "unix:"}, {URL: "ftp://localhost"},
		{URL: "http://me:hunter2@localhost"}, {URL: "http://localhost/?token=hunter2"}, {URL: "http://localhost/#"},
		{URL: "http://localhost", Token: "hunter2\r\nA: b"}, {URL: "http://localhost", Flags: []string{"--keep"}},
		{URL: "http://localhost", TLS: &tls.Config{}},
	} {
		_, err := New(options)
		equal(t, strings.Contains(fails(t, err, "invalid_request", "").Error(), "hunter2"), false)
	}
}

func TestOtherVersions(t *testing.T) {
	run := func(greeting, answer string) *Outcome {
		return pretend(t, wire("hello", 0, greeting), answer).Run(background, echo, 1)
	}
	news := wire("news", 0, "{}") + wire("news", 1, "[") + wire("ping", 0, "") + wire("outcome", 9, "{}")
	gives(t, run(hello, news+wire("outcome", 1, `{"ok":true,"output":7,"new":1}`)), "7")
	unavailable(t, run(`{"protocol":2,"version":"9.0.0"}`, ""), "9.0.0, speaks protocol 2", false, false)
	unavailable(t, run(hello, wire("error", 0, `{"message":"bad frame"}`)), "bad frame", true, true)
	unavailable(t, run(hello, "outcome 1 -1\n"), "does not speak", true, true)
	for _, broken := range []string{`{}`, `{"ok":true}`, `{"ok":true,"output":1,"error":{}}`, `{"ok":tr`} {
		fails(t, run(hello, wire("outcome", 1, broken)).Error, "internal", "cannot read")
	}
}

func TestASilentServerIsLost(t *testing.T) {
	shorten(t, &maxSilence, time.Second)
	unavailable(t, pretend(t, wire("hello", 0, hello), "").Run(background, echo, 1), "timeout", true, true)
}
