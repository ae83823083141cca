package handlerhost

import (
	"strings"
	"sync"
)

const (
	lostWithHost    = "the host is not the one that ran the earlier cells, so their variables are gone."
	maxInterpreters = 4096
)

type interpreter struct {
	session string
	// Every other language runs in Node.
	isPython bool
}

// interpreters remembers where each one's last cell ran, as a new host knows nothing of what an old one has lost.
type interpreters struct {
	mu sync.Mutex
	// The host's instance, for the latest interpreters and for those before them.
	recent, older map[interpreter]string
}

// note adds a loss to the reply.
func (i *interpreters) note(session, language, instance string, reply *CellReply) {
	key := interpreter{session, language == "" || strings.HasPrefix(strings.ToLower(language), "py")}
	i.mu.Lock()
	defer i.mu.Unlock()
	before, isKnown := i.recent[key]
	if !isKnown {
		before, isKnown = i.older[key]
	}
	if i.recent == nil || len(i.recent) >= maxInterpreters {
		i.recent, i.older = map[interpreter]string{}, i.recent
	}
	i.recent[key] = instance
	if isKnown && before != instance && !reply.StateLost {
		reply.StateLost, reply.Warnings = true, append(reply.Warnings, lostWithHost)
	}
}

func (i *interpreters) forget(session string) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for _, isPython := range []bool{false, true} {
		delete(i.recent, interpreter{session, isPython})
		delete(i.older, interpreter{session, isPython})
	}
}
