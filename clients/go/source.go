package handlerhost

import (
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"
)

var languageByExtension = map[string]string{
	".py": "python", ".js": "node", ".mjs": "node", ".cjs": "node",
	".ts": "typescript", ".mts": "typescript", ".cts": "typescript", ".sh": "shell", ".wasm": "wasm",
}

// readPath replaces Path with what it holds, for a server that cannot see this machine's files.
func (r *Request) readPath(limit int64) error {
	info, err := os.Stat(r.Path)
	if err != nil {
		return err
	}
	reader := &sourceReader{room: limit}
	if info.IsDir() {
		err = reader.readFolder(r)
	} else {
		err = reader.readHandler(r, r.Path)
	}
	r.Path = ""
	return err
}

type sourceReader struct {
	// room is how many more bytes the server would take.
	room int64
	// root is the real path of the handler's folder.
	root    string
	modules map[string]string
}

func (s *sourceReader) readHandler(r *Request, path string) (err error) {
	if r.Language == "" {
		r.Language = languageByExtension[filepath.Ext(path)]
	}
	switch r.Language {
	case "":
		return fmt.Errorf("the extension of %s does not tell its language, so set Language", path)
	case "wasm":
		plugin, err := s.readFile(path)
		r.Source = base64.StdEncoding.EncodeToString(plugin)
		return err
	}
	r.Source, err = s.readText(path)
	return err
}

func (s *sourceReader) readFolder(r *Request) (err error) {
	if len(r.Modules) > 0 {
		return errors.New("a request for a folder takes no Modules")
	}
	if s.root, err = realPath(r.Path); err != nil {
		return err
	}
	name, err := findHandler(r.Path, r.Language)
	if err != nil {
		return err
	}
	path := filepath.Join(s.root, name)
	if _, err := s.follow(path); err != nil {
		return err
	}
	if err := s.readHandler(r, path); err != nil || r.Language == "wasm" {
		return err
	}
	s.modules = map[string]string{}
	r.Modules = s.modules
	return s.readModules("", name, []string{s.root})
}

func findHandler(folder, language string) (string, error) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return "", err
	}
	var names, inLanguage []string
	for _, entry := range entries {
		extension, isHandler := strings.CutPrefix(entry.Name(), "handler")
		if its, isKnown := languageByExtension[extension]; isHandler && isKnown && !entry.IsDir() {
			names = append(names, entry.Name())
			if its == language {
				inLanguage = append(inLanguage, entry.Name())
			}
		}
	}
	switch {
	case len(inLanguage) == 1:
		return inLanguage[0], nil
	case len(names) == 1:
		return names[0], nil
	case len(names) == 0:
		return "", fmt.Errorf("%s has no handler.* file, such as handler.py", folder)
	}
	return "", fmt.Errorf("%s has several handlers: %s", folder, strings.Join(names, ", "))
}

// readModules reads the folder at prefix. The trail holds the real paths that led there, and ends with its own.
func (s *sourceReader) readModules(prefix, handler string, trail []string) error {
	entries, err := os.ReadDir(trail[len(trail)-1])
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := prefix + entry.Name()
		path := filepath.Join(s.root, name)
		if name == handler || isLeftOut(path) {
			continue
		}
		if !utf8.ValidString(name) {
			return fmt.Errorf("the name of %q is not UTF-8", path)
		}
		target, err := s.follow(path)
		if err != nil {
			return err
		}
		if slices.Contains(trail, target) {
			return fmt.Errorf("%s is a link to a folder that holds it", path)
		}
		if isFolder(target) {
			err = s.readModules(name+"/", handler, append(trail, target))
		} else {
			s.modules[name], err = s.readText(path)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// follow gives the real path, which must lie in the handler's folder.
func (s *sourceReader) follow(path string) (string, error) {
	target, err := realPath(path)
	if err != nil {
		return "", fmt.Errorf("cannot follow %s: %w", path, err)
	}
	if relative, err := filepath.Rel(s.root, target); err != nil || !filepath.IsLocal(relative) {
		return "", fmt.Errorf("%s is a link that leads out of the handler's folder", path)
	}
	return target, nil
}

func (s *sourceReader) readFile(path string) ([]byte, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	if s.room -= info.Size(); s.room < 0 {
		return nil, fmt.Errorf("with %s, the request is longer than the host takes", path)
	}
	return os.ReadFile(path)
}

func (s *sourceReader) readText(path string) (string, error) {
	contents, err := s.readFile(path)
	if err == nil && !utf8.Valid(contents) {
		err = fmt.Errorf("%s is not UTF-8 text, so it cannot be sent to a server as part of a handler", path)
	}
	return string(contents), err
}

func isLeftOut(path string) bool {
	name := filepath.Base(path)
	if strings.HasPrefix(name, ".") || name == "__pycache__" || name == "node_modules" {
		return true
	}
	_, err := os.Stat(filepath.Join(path, "pyvenv.cfg"))
	return err == nil || isFolder(filepath.Join(path, "conda-meta"))
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// absolutePath resolves each `..` as the kernel would, after the links before it. Later links keep their names.
func absolutePath(path string) (string, error) {
	const separator = string(filepath.Separator)
	if !filepath.IsAbs(path) {
		current, err := os.Getwd()
		if err != nil {
			return "", err
		}
		path = current + separator + path
	}
	at := strings.LastIndex(path+separator, separator+".."+separator)
	if at < 0 {
		return filepath.Clean(path), nil
	}
	head, err := filepath.EvalSymlinks(path[:at+len("/..")])
	return filepath.Join(head, path[at+len("/.."):]), err
}

func realPath(path string) (string, error) {
	path, err := absolutePath(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}
