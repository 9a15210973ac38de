// Approves one round of a claim: approve CLAIM ROUND REVIEWER.
// Reads ASSENT_URL and ASSENT_TOKEN, and prints the transaction's state.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"math/rand/v2"
	"net/http"
	"os"
	"time"
)

type transactionReply struct {
	State string
	Error struct{ Message string }
}

// postTransaction submits the JSON request in body, and returns the HTTP status and the reply.
func postTransaction(body []byte) (status int, reply transactionReply, err error) {
	request, err := http.NewRequest("POST", os.Getenv("ASSENT_URL")+"/v1/transactions", bytes.NewReader(body))
	if err != nil {
		return 0, reply, err
	}
	request.Header.Set("Authorization", "Bearer "+os.Getenv("ASSENT_TOKEN"))
	response, err := (&http.Client{Timeout: 40 * time.Second}).Do(request)
	if err != nil {
		return 0, reply, err
	}
	defer response.Body.Close()
	err = json.NewDecoder(response.Body).Decode(&reply)
	return response.StatusCode, reply, err
}

func main() {
	// One id for all attempts, so that a retry cannot approve twice.
	id := fmt.Sprintf("%016x%016x", rand.Uint64(), rand.Uint64())
	body, err := json.Marshal(map[string]any{
		"id":           id,
		"flow":         "approve-claim",
		"input":        map[string]any{"claim": json.Number(os.Args[1]), "round": json.Number(os.Args[2])},
		"context":      os.Args[3],
		"wait_seconds": 30,
	})
	if err != nil {
		log.Fatal(err)
	}
	for range 10 {
		switch status, reply, err := postTransaction(body); {
		case err != nil || status == 429 || status == 503:
			time.Sleep(time.Second)
		case status == 200:
			fmt.Println(reply.State)
			return
		default:
			log.Fatal(reply.Error.Message)
		}
	}
	log.Fatalf("no answer; look up the transaction %s before approving again", id)
}
