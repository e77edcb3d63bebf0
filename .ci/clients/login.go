// Logs in with Go's drivers. Each leaves its name on the server, where tests/clients looks for it.
//
//	login-go TYPE URL
package main

import (
	"context"
	"database/sql"
	"fmt"
	"net/url"
	"os"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "github.com/lib/pq"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func insert(name, driver, address string) {
	must(must(sql.Open(driver, address)).Exec("insert into visits values ('" + name + "')"))
}

func main() {
	ctx, address := context.Background(), os.Args[2]
	parts := must(url.Parse(address))
	switch os.Args[1] {
	case "postgres":
		os.Setenv("PGSSLMODE", "disable") // As for the official image, which has no TLS either.
		insert("lib-pq", "postgres", address)
		insert("pgx", "pgx", address)
	case "mysql":
		insert("go-sql-driver", "mysql", fmt.Sprintf("%s@tcp(%s)%s", parts.User, parts.Host, parts.Path))
	case "redis":
		must(redis.NewClient(must(redis.ParseURL(address))).SAdd(ctx, "visits", "go-redis").Result())
	case "mongodb":
		database := must(mongo.Connect(options.Client().ApplyURI(address))).Database(parts.Path[1:])
		must(database.Collection("visits").InsertOne(ctx, map[string]string{"_id": "mongo-go"}))
	case "rabbitmq":
		channel := must(must(amqp.Dial(address)).Channel())
		must(channel.QueueDeclare("amqp091-go", true, false, false, false, nil))
	}
}
