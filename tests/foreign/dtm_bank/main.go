// Command dtm-bank is a saga and TCC participant built on DTM's barrier library. It has no
// Assent-specific code.
//
//	dtm-bank DATA_DIR
//
// The first line of its output is the address that it listens on.
package main

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"sync"

	"github.com/dtm-labs/client/dtmcli"
	"github.com/lib/pq"
)

const schema = `
create schema if not exists dtm_barrier;
create table if not exists dtm_barrier.barrier (
	trans_type varchar(45),
	gid        varchar(128),
	branch_id  varchar(128),
	op         varchar(45),
	barrier_id varchar(45),
	reason     varchar(45),
	constraint uniq_barrier unique (gid, branch_id, op, barrier_id)
);
create table if not exists account (
	name    text primary key,
	balance bigint not null,
	frozen  bigint not null,
	check (balance >= frozen)
);
insert into account values ('a', 100, 0), ('b', 100, 0) on conflict do nothing;`

// effect is what a route adds to an account, in multiples of the request's amount.
type effect struct{ balance, frozen int64 }

var routes = map[string]effect{
	"/out":      {balance: -1},
	"/out-undo": {balance: +1},
	"/in":       {balance: +1},
	"/in-undo":  {balance: -1},
	"/try":      {frozen: +1},
	"/confirm":  {balance: -1, frozen: -1},
	"/cancel":   {frozen: -1},
}

type transfer struct {
	Account        string `json:"account"`
	Amount         int64  `json:"amount"`
	DropFirstReply bool   `json:"drop_first_reply"`
}

type accountState struct {
	Balance int64 `json:"balance"`
	Frozen  int64 `json:"frozen"`
}

type bank struct {
	db             *sql.DB
	droppedReplies sync.Map
}

// apply updates the account in request. A business failure wraps dtmcli.ErrFailure.
func (e effect) apply(tx *sql.Tx, request transfer) error {
	result, err := tx.Exec(
		"update account set balance = balance + $1, frozen = frozen + $2 where name = $3",
		e.balance*request.Amount, e.frozen*request.Amount, request.Account)
	var dbError *pq.Error
	if errors.As(err, &dbError) && dbError.Code.Name() == "check_violation" {
		return fmt.Errorf("insufficient funds: %w", dtmcli.ErrFailure)
	}
	if err != nil {
		return err
	}
	rowCount, err := result.RowsAffected()
	if err == nil && rowCount == 0 {
		return fmt.Errorf("no such account: %w", dtmcli.ErrFailure)
	}
	return err
}

// createBranchHandler returns a handler that applies e inside DTM's barrier.
func (b *bank) createBranchHandler(e effect) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		barrier, err := dtmcli.BarrierFromQuery(r.URL.Query())
		if err != nil {
			writeReply(w, err)
			return
		}
		var request transfer
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
			writeReply(w, err)
			return
		}
		err = barrier.CallWithDB(b.db, func(tx *sql.Tx) error { return e.apply(tx, request) })
		if request.DropFirstReply {
			key := [...]string{barrier.Gid, barrier.BranchID, barrier.Op}
			if _, wasDropped := b.droppedReplies.LoadOrStore(key, true); !wasDropped {
				// This panic makes net/http close the connection without a reply.
				panic(http.ErrAbortHandler)
			}
		}
		if err != nil {
			writeReply(w, err)
			return
		}
		writeReply(w, dtmcli.MapSuccess)
	}
}

func (b *bank) handleBalances(w http.ResponseWriter, _ *http.Request) {
	rows, err := b.db.Query("select name, balance, frozen from account")
	if err != nil {
		writeReply(w, err)
		return
	}
	defer rows.Close()
	accounts := map[string]accountState{}
	for rows.Next() {
		var name string
		var state accountState
		if err := rows.Scan(&name, &state.Balance, &state.Frozen); err != nil {
			writeReply(w, err)
			return
		}
		accounts[name] = state
	}
	if err := rows.Err(); err != nil {
		writeReply(w, err)
		return
	}
	writeReply(w, accounts)
}

// writeReply writes result, a value or an error, with DTM's status code and JSON body.
func writeReply(w http.ResponseWriter, result any) {
	status, body := dtmcli.Result2HttpJSON(result)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	if err := json.NewEncoder(w).Encode(body); err != nil {
		log.Print(err)
	}
}

func serve(dataDir string) error {
	db, err := startPostgres(dataDir)
	if err != nil {
		return err
	}
	if _, err := db.Exec(schema); err != nil {
		return err
	}
	dtmcli.SetCurrentDBType(dtmcli.DBTypePostgres)

	service := &bank{db: db}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /balances", service.handleBalances)
	for path, e := range routes {
		mux.HandleFunc("POST "+path, service.createBranchHandler(e))
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(listener.Addr())
	return http.Serve(listener, mux)
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: dtm-bank DATA_DIR")
	}
	log.Fatal(serve(os.Args[1]))
}
