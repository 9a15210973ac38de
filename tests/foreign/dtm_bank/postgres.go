package main

import (
	"database/sql"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"time"
)

const nobodyID = 65534

// startPostgres runs a private server, because DTM's barrier uses SQL that SQLite lacks. The
// server listens only on a socket in dataDir, and exits when this process exits or is killed.
func startPostgres(dataDir string) (*sql.DB, error) {
	programs, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(programs) == 0 {
		return nil, errors.New("PostgreSQL is missing: install Debian's postgresql package")
	}
	bin := filepath.Dir(programs[len(programs)-1])
	cluster, err := filepath.Abs(filepath.Join(dataDir, "postgres"))
	if err != nil {
		return nil, err
	}
	owner, err := makeClusterDir(cluster)
	if err != nil {
		return nil, err
	}

	// The parent-death signal follows the thread that started the child, so that thread must live.
	runtime.LockOSThread()
	buildCommand := func(program string, arguments ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(bin, program), arguments...)
		cmd.Dir = "/"
		cmd.Stderr = os.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: owner, Pdeathsig: syscall.SIGQUIT}
		return cmd
	}
	if _, err := os.Stat(filepath.Join(cluster, "PG_VERSION")); err != nil {
		initdb := buildCommand("initdb", "-D", cluster, "-U", "bank", "-A", "trust", "-E", "UTF8",
			"--no-locale", "--no-sync")
		if err := initdb.Run(); err != nil {
			return nil, fmt.Errorf("initdb (can every user reach %s?): %w", dataDir, err)
		}
	}
	server := buildCommand("postgres", "-D", cluster, "-k", cluster, "-p", "5432",
		"--listen_addresses=", "--fsync=off", "--log_min_messages=fatal")
	if err := server.Start(); err != nil {
		return nil, err
	}
	return connectWithRetry(cluster)
}

// makeClusterDir creates the directory cluster, and returns the user to run PostgreSQL as, since it
// refuses root. nil means the current user.
func makeClusterDir(cluster string) (*syscall.Credential, error) {
	if err := os.MkdirAll(cluster, 0o700); err != nil || os.Geteuid() != 0 {
		return nil, err
	}
	dataDir := filepath.Dir(cluster)
	info, err := os.Stat(dataDir)
	if err != nil {
		return nil, err
	}
	err = errors.Join(os.Chmod(dataDir, info.Mode()|0o011), os.Chown(cluster, nobodyID, nobodyID))
	return &syscall.Credential{Uid: nobodyID, Gid: nobodyID}, err
}

// connectWithRetry connects to the server in socketDir, retrying for up to 30 seconds.
func connectWithRetry(socketDir string) (*sql.DB, error) {
	db, err := sql.Open("postgres",
		fmt.Sprintf("host='%s' port=5432 user=bank dbname=postgres sslmode=disable", socketDir))
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(16)
	deadline := time.Now().Add(30 * time.Second)
	for {
		if err := db.Ping(); err == nil || time.Now().After(deadline) {
			return db, err
		}
		time.Sleep(50 * time.Millisecond)
	}
}
