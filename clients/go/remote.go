package handlerhost

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// A server pings every 15 s, so one that is silent for this long has gone. Tests shorten it.
var maxSilence = 60 * time.Second

type server struct {
	network, address string
	// tls is nil for a plain connection.
	tls   *tls.Config
	route *url.URL
	token Secret
}

// remote never quotes the URL, which may hold a password by mistake.
func remote(options Options) (opener, error) {
	if strings.ContainsFunc(string(options.Token), func(r rune) bool { return r < ' ' || r == 0x7f }) {
		return nil, errors.New("the token holds a line end or another control character")
	}
	s := &server{network: "tcp", token: options.Token}
	base := options.URL
	if path, isUnix := strings.CutPrefix(base, "unix:"); isUnix && path != "" {
		s.network, s.address, base = "unix", path, "http://localhost"
	}
	parsed, err := url.Parse(strings.TrimRight(base, "/") + "/v1/connect")
	if err != nil || parsed.Hostname() == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return nil, errors.New("the URL must be http://HOST[:PORT][/PREFIX], the same with https, or unix:PATH")
	}
	if parsed.User != nil || strings.ContainsAny(base, "?#") {
		return nil, errors.New("the URL must have no user, password, query or fragment")
	}
	s.route = parsed
	port := "80"
	if parsed.Scheme == "https" {
		port, s.tls = "443", &tls.Config{}
		if options.TLS != nil {
			s.tls = options.TLS.Clone()
		}
		// Only HTTP/1.1 has upgrades.
		s.tls.NextProtos = []string{"http/1.1"}
	} else if options.TLS != nil {
		return nil, errors.New("the option TLS needs an https:// URL")
	}
	if parsed.Port() != "" {
		port = parsed.Port()
	}
	if s.network == "tcp" {
		s.address = net.JoinHostPort(parsed.Hostname(), port)
	}
	return s.open, nil
}

func (s *server) open(ctx context.Context) (*link, *Error) {
	dial := new(net.Dialer).DialContext
	if s.tls != nil {
		dial = (&tls.Dialer{Config: s.tls}).DialContext
	}
	socket, err := dial(ctx, s.network, s.address)
	if err != nil {
		return nil, s.explain(err, false)
	}
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	reader := bufio.NewReaderSize(watchedReader{socket, maxSilence}, bufferSize)
	if refused := s.upgrade(socket, reader); refused != nil {
		socket.Close()
		return nil, refused
	}
	return &link{socket, reader, s.explain}, nil
}

func (s *server) upgrade(socket net.Conn, reader *bufio.Reader) *Error {
	request := &http.Request{Method: http.MethodGet, URL: s.route, Header: http.Header{}}
	request.Header.Set("Connection", "upgrade")
	request.Header.Set("Upgrade", fmt.Sprintf("handler/%d", protocol))
	if s.token != "" {
		request.Header.Set("Authorization", "Bearer "+string(s.token))
	}
	if err := request.Write(socket); err != nil {
		return s.explain(err, false)
	}
	response, err := http.ReadResponse(reader, request)
	if err != nil {
		return s.explain(err, false)
	}
	status := response.StatusCode
	switch status {
	case http.StatusSwitchingProtocols:
		return nil
	case http.StatusNotFound:
		return failure("unavailable", "%s has no route %s, so it is too old for this client", s.address, s.route.Path).
			hint("upgrade the server, or correct the URL")
	}
	// A body that is cut short is no outcome, and then the status must do.
	body, _ := io.ReadAll(io.LimitReader(response.Body, bufferSize))
	if refused := refusal(body); refused != nil {
		return refused
	}
	return failure("unavailable", "%s answered %d %s instead of upgrading", s.address, status, http.StatusText(status)).
		retryable(status == http.StatusTooManyRequests || status >= 500)
}

func (s *server) explain(why error, wasGreeted bool) *Error {
	if wasGreeted {
		return failure("unavailable", "the connection to %s was lost: %w", s.address, why).retryable(true)
	}
	return failure("unavailable", "cannot connect to %s: %w", s.address, why).retryable(mayPass(why))
}

// mayPass tells a fault of the network from one in the settings, such as a wrong name or certificate.
func mayPass(why error) bool {
	var name *net.DNSError
	var address *net.AddrError
	var network *net.OpError
	switch {
	case errors.As(why, &name):
		return !name.IsNotFound
	case errors.As(why, &address), errors.Is(why, fs.ErrPermission):
		return false
	case errors.As(why, &network):
		// That is how crypto/tls reports that the server has turned down the handshake.
		return network.Op != "remote error"
	}
	return errors.Is(why, io.EOF) || errors.Is(why, io.ErrUnexpectedEOF) || errors.Is(why, context.DeadlineExceeded)
}

// watchedReader fails once its socket has been silent for too long.
type watchedReader struct {
	socket   net.Conn
	patience time.Duration
}

func (w watchedReader) Read(buffer []byte) (int, error) {
	w.socket.SetReadDeadline(time.Now().Add(w.patience))
	return w.socket.Read(buffer)
}
