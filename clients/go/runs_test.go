package handlerhost

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"testing"
	"time"
)

const odd = "a/b?c=d&e+f%2F#g"

var sleep = Request{Language: "shell", Source: "sleep 200"}

// listed gives the ids in the history, and the error that ended it.
func listed(host *Host, filters Filters) (ids []string, err error) {
	host.History(background, filters)(func(record *RunRecord, failed error) bool {
		if err = failed; err == nil {
			ids = append(ids, record.ID)
		}
		return true
	})
	return ids, err
}

func errorOf[T any](_ T, err error) error { return err }

func TestSharedServer(t *testing.T) {
	const acmeToken = "a-token-for-the-tenant-acme"
	tokenFile := filepath.Join(folder(t, map[string]string{"token": acmeToken}), "token")
	settings := folder(t, map[string]string{"settings": fmt.Sprintf("[tenants.acme]\ntoken_file = %q", tokenFile)})
	address, _ := serve(t, "127.0.0.1:0", "--config", filepath.Join(settings, "settings"))
	host := open(t, Options{URL: "http://" + address, Token: token})
	own := RunOptions{}

	t.Run("labels and the trace", func(t *testing.T) {
		request := python("def handler(_, context): return [context.labels['a'], context.traceparent, context.tracestate]")
		request.Labels, request.Tracestate = map[string]string{"a": "b"}, "c=d"
		request.Traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
		var seen []string
		check(Decode(must(host.Call(background, request, nil)), &seen))
		equal(t, seen, []string{"b", request.Traceparent, "c=d"})
	})

	t.Run("processor time", func(t *testing.T) {
		request := python("while True: pass")
		request.CPUMs = 50
		fails(t, host.Run(background, request, nil).Error, "timeout", "CpuLimit")
	})

	t.Run("a run outlives its connection", func(t *testing.T) {
		const large = "1000000000000000000000000000001"
		first, request := open(t, Options{URL: "http://" + address, Token: token}), echo
		request.ID = odd
		equal(t, *must(first.Submit(background, request, json.Number(large))), Submitted{odd, "queued"})
		first.Close()
		gives(t, must(host.Wait(background, odd, own)), large)
		record := must(host.GetRun(background, odd, own))
		gives(t, record.Outcome, large)
		equal(t, record.State == "done" && *record.OK && !record.EndedAt.Before(record.CreatedAt), true)
		fails(t, errorOf(host.Submit(background, request, 1)), "invalid_request", "IdInUse")
	})

	t.Run("refusals", func(t *testing.T) {
		logged := echo
		logged.OnLog = func(_, _ string) {}
		fails(t, errorOf(host.Submit(background, logged, 1)), "invalid_request", "neither Functions nor OnLog")
		fails(t, errorOf(host.Submit(background, asking(nil), 1)), "invalid_request", "neither Functions nor OnLog")
		fails(t, errorOf(host.Submit(background, echo, math.NaN())), "invalid_request", "not JSON")
		fails(t, errorOf(host.Wait(background, "missing", own)), "invalid_request", "no stored run")
		fails(t, errorOf(host.Cancel(background, "", own)), "invalid_request", "is empty")
		fails(t, errorOf(listed(host, Filters{Labels: map[string]string{"a=b": ""}})), "invalid_request", "holds a `=`")
		fails(t, errorOf(listed(host, Filters{State: "lost"})), "invalid_request", "queued, running")
	})

	t.Run("history", func(t *testing.T) {
		request, before := echo, time.Now().In(time.FixedZone("", 5*3600))
		labels := map[string]string{"odd &key": odd + " é"}
		request.Labels = labels
		var ids []string
		for len(ids) < 3 {
			ids = append([]string{must(host.Submit(background, request, nil)).ID}, ids...)
		}
		equal(t, must(listed(host, Filters{Labels: labels, Since: before, Tenant: Ptr(""), PageSize: 2})), ids)
		for _, filters := range []Filters{{Until: before}, {Handler: "other"}, {Tenant: Ptr("acme")}} {
			filters.Labels = labels
			equal(t, must(listed(host, filters)), nil)
		}
		count := 0
		host.History(background, Filters{})(func(*RunRecord, error) bool { count++; return false })
		equal(t, count, 1)
	})

	t.Run("tenant", func(t *testing.T) {
		acme := open(t, Options{URL: "http://" + address, Token: acmeToken})
		id := must(acme.Submit(background, sleep, nil)).ID
		equal(t, must(listed(acme, Filters{})), []string{id})
		ctx, stop := context.WithTimeout(background, 50*time.Millisecond)
		defer stop()
		equal(t, errors.Is(errorOf(acme.Wait(ctx, id, own)), context.DeadlineExceeded), true)
		equal(t, must(host.Cancel(background, id, own)), false)
		equal(t, must(host.Cancel(background, id, RunOptions{Tenant: "acme"})), true)
		fails(t, must(acme.Wait(background, id, own)).Error, "cancelled", "")
	})
}

func TestSubmitReadsAPathForAPrivateHost(t *testing.T) {
	host := open(t, Options{Flags: []string{"--data", t.TempDir()}})
	path := folder(t, map[string]string{"handler.py": "from lib import handler", "lib.py": echo.Source})
	gives(t, must(host.Wait(background, must(host.Submit(background, Request{Path: path}, 7)).ID, RunOptions{})), "7")
}

func TestWaitOutlastsARestart(t *testing.T) {
	data := t.TempDir()
	address, process := serveFrom(t, data, "127.0.0.1:0")
	host := open(t, Options{URL: "http://" + address, Token: token})
	id := must(host.Submit(background, sleep, nil)).ID
	outcome := make(chan *Outcome)
	go func() { outcome <- must(host.Wait(background, id, RunOptions{})) }()
	waitUntil(t, func() bool { return must(host.GetRun(background, id, RunOptions{})).State == "running" })
	check(process.Kill())
	must(process.Wait())
	serveFrom(t, data, address)
	fails(t, (<-outcome).Error, "unavailable", "Interrupted")
}
