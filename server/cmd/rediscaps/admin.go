package main

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/api"
	"github.com/rediscaps/rediscaps/server/internal/tenants"
)

// none removes a setting.
const none = "none"

func (a *app) usageCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "usage NAMESPACE TENANT",
		Short:   "Show a tenant's counters, and why it is refused",
		Long:    "Show each of a tenant's counters, with the plan, exception and credits behind its max, and say which are full.",
		Example: "  rediscaps usage shop acme",
		Args:    takes(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return ask(cmd.Context(), a, http.MethodGet, tenantPath(args, "usage"), nil, func(usage api.Usage) error {
				return printUsage(a.out, args[0], args[1], usage)
			})
		},
	}
}

func (a *app) topCommand() *cobra.Command {
	var rows int
	cmd := &cobra.Command{
		Use:     "top NAMESPACE",
		Short:   "Show the tenants nearest their limits",
		Long:    "Show the fullest counters of all tenants. It reads every counter in the namespace, so don't poll it fast.",
		Example: "  rediscaps top shop -n 50",
		Args:    takes(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if rows < 1 || rows > 1000 {
				return fmt.Errorf("--rows is %d, and must be from 1 to 1000", rows)
			}
			path := "/v1/namespaces" + pathOf(args[0], "nearest") + "?page_size=" + strconv.Itoa(rows)
			return ask(cmd.Context(), a, http.MethodGet, path, nil, func(page struct{ Counters []rediscaps.Counter }) error {
				return printTop(a.out, page.Counters)
			})
		},
	}
	cmd.Flags().IntVarP(&rows, "rows", "n", 20, "how many counters to show")
	return cmd
}

// editRecord calls a route that answers with the tenant's record.
func (a *app) editRecord(cmd *cobra.Command, args []string, method string, body members, more ...string) error {
	return ask(cmd.Context(), a, method, tenantPath(args, more...), body, func(record tenants.Record) error {
		return printRecord(a.out, args[0], args[1], record)
	})
}

func (a *app) planCommand() *cobra.Command {
	var anchor string
	cmd := &cobra.Command{
		Use:   "plan NAMESPACE TENANT [PLAN]",
		Short: "Put a tenant on a plan",
		Long: `Put a tenant on one of the file's plans, at once and on all replicas. An empty PLAN, "", is no plan.
Its usage, exceptions and credits stay. With nothing to change, show the tenant's record.`,
		Example: "  rediscaps plan shop acme pro\n  rediscaps plan shop acme pro --anchor 2027-01-15",
		Args:    takes(2, 3),
		RunE: func(cmd *cobra.Command, args []string) error {
			change := members{}
			if len(args) == 3 {
				change["plan"] = args[2]
			}
			if anchor == none {
				change["anchor"] = nil
			} else if err := change.setTime("anchor", anchor); err != nil {
				return err
			}
			if len(change) == 0 {
				return a.editRecord(cmd, args, http.MethodGet, nil)
			}
			return a.editRecord(cmd, args, http.MethodPatch, change)
		},
	}
	cmd.Flags().StringVar(&anchor, "anchor", "", "lay out its budgets' periods from this `TIME`, such as the subscription's start; none for the calendar")
	return cmd
}

// setTime reads a flag's time, unless that is empty. A date means its start in UTC.
func (m members) setTime(name, text string) error {
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if t, err := time.Parse(layout, text); err == nil {
			m[name] = t
			return nil
		}
	}
	if text == "" {
		return nil
	}
	return fmt.Errorf("--%s is %q, and must be a time such as 2027-01-31 or 2027-01-31T09:00:00+01:00", name, text)
}

func (a *app) maxCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "max NAMESPACE TENANT LIMIT MAX",
		Short:   "Give a tenant an exception to one limit",
		Long:    "Give a tenant its own max for one limit, whatever its plan. MAX is a number, unlimited, or none to remove the exception.",
		Example: "  rediscaps max shop acme requests 5000\n  rediscaps max shop acme requests none",
		Args:    takes(4),
		RunE: func(cmd *cobra.Command, args []string) error {
			var exception *tenants.Max
			if args[3] != none {
				n, err := tenants.ParseMax(args[3])
				if err != nil {
					return fmt.Errorf("MAX is %q, and %w, or %q", args[3], err, none)
				}
				exception = &n
			}
			return a.editRecord(cmd, args, http.MethodPatch, members{"max": members{args[2]: exception}})
		},
	}
}

func (a *app) creditCommand() *cobra.Command {
	var id, starts, expires, revoke string
	cmd := &cobra.Command{
		Use:   "credit NAMESPACE TENANT (LIMIT AMOUNT | --revoke ID)",
		Short: "Give a tenant an amount on top of a budget",
		Long: `Give a tenant an amount on top of a limit that has a period. It is used once the period's
allowance is, and what is left carries into later periods. With --id the command is safe to repeat.`,
		Example: "  rediscaps credit shop acme orders 500 --id invoice-1042 --expires 2030-01-01\n  rediscaps credit shop acme --revoke invoice-1042",
		Args: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("revoke") {
				return takes(2)(cmd, args)
			}
			return takes(4)(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 2 {
				return a.revoke(cmd, args, revoke)
			}
			amount, err := strconv.ParseInt(args[3], 10, 64)
			if err != nil {
				return fmt.Errorf("AMOUNT is %q, and must be a whole number", args[3])
			}
			credit := members{"limit": args[2], "amount": amount}
			if err := cmp.Or(credit.setTime("starts", starts), credit.setTime("expires", expires)); err != nil {
				return err
			}
			if !cmd.Flags().Changed("id") {
				id = rand.Text()[:12]
			}
			if err := a.editRecord(cmd, args, http.MethodPut, credit, "credits", id); err != nil {
				return adviseID(err, id)
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&id, "id", "", "the credit's `ID`, such as an invoice's number (default: one is made up)")
	cmd.Flags().StringVar(&starts, "starts", "", "the `TIME` from which it can be used (default: now)")
	cmd.Flags().StringVar(&expires, "expires", "", "the `TIME` at which what is left is gone (default: never)")
	cmd.Flags().StringVar(&revoke, "revoke", "", "take back what is left of the credit with this `ID`")
	return cmd
}

// revoke fails for an ID that the tenant does not have, which the route takes for a repeat. It sends
// the deletion even so, since an earlier one may be stored and not yet hold.
func (a *app) revoke(cmd *cobra.Command, args []string, id string) error {
	var before tenants.Record
	data, err := a.send(cmd.Context(), http.MethodGet, tenantPath(args), nil)
	if err != nil {
		return err
	}
	_ = json.Unmarshal(data, &before) // The next answer is checked.
	if _, known := before.Credits[id]; known {
		return a.editRecord(cmd, args, http.MethodDelete, nil, "credits", id)
	}
	if _, err := a.send(cmd.Context(), http.MethodDelete, tenantPath(args, "credits", id), nil); err != nil {
		return err
	}
	return fmt.Errorf("%s has no credit %s in %s: rediscaps usage lists its credits", shown(args[1]), shown(id), shown(args[0]))
}

// adviseID keeps an operator from giving a credit twice, when the first try may have been stored.
func adviseID(err error, id string) error {
	if rediscaps.StatusCode(err) < http.StatusInternalServerError {
		return err
	}
	return fmt.Errorf("%w\nTo try again, give --id %s", err, shown(id))
}

func (a *app) resetCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "reset NAMESPACE TENANT LIMIT [VARIABLE=VALUE...]",
		Short: "Start one counter afresh",
		Long: `Start one counter afresh: a window from 0, and a cap or a budget from the callback, or without one from 0.
Open reservations stay. For a global limit, give "" as the TENANT.`,
		Example: "  rediscaps reset shop acme requests\n  rediscaps reset shop acme logins user=ann",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) < 3 || slices.ContainsFunc(args[3:], func(arg string) bool { return !strings.Contains(arg, "=") }) {
				return usageError(cmd)
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			variables := map[string]string{}
			for _, arg := range args[3:] {
				name, value, _ := strings.Cut(arg, "=")
				variables[name] = value
			}
			body := members{"namespace": args[0], "tenant": args[1], "limit": args[2], "variables": variables}
			return ask(cmd.Context(), a, http.MethodPost, "/v1/reset", body, func(struct{}) error {
				_, err := fmt.Fprintf(a.out, "Reset %s for %s in %s.\n", counterName(args[2], variables), tenantName(args[1]), shown(args[0]))
				return err
			})
		},
	}
}

func (a *app) purgeCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "purge NAMESPACE TENANT",
		Short:   "Erase a tenant",
		Long:    "Erase a tenant's plan, exceptions, credits, counters and request ids in one namespace. It cannot be undone.\nStop the tenant's requests first.",
		Example: "  rediscaps purge shop acme",
		Args:    takes(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return ask(cmd.Context(), a, http.MethodPost, "/v1/purge", members{"namespace": args[0], "tenant": args[1]}, func(struct{}) error {
				_, err := fmt.Fprintf(a.out, "Erased %s from %s.\n", shown(args[1]), shown(args[0]))
				return err
			})
		},
	}
}
