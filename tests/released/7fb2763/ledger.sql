SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE FUNCTION public.ledger_refuse_change() RETURNS trigger
    LANGUAGE plpgsql
    AS $$ BEGIN RAISE EXCEPTION 'the ledger is append-only'; END $$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.accounts (
    id bigint NOT NULL,
    name text NOT NULL,
    credit bigint NOT NULL,
    earnings bigint NOT NULL,
    held bigint NOT NULL,
    net_fees bigint NOT NULL,
    unfunded bigint NOT NULL,
    overdraft bigint NOT NULL
);
CREATE TABLE public.blocklists (
    manager text NOT NULL,
    version bigint NOT NULL,
    digest bytea NOT NULL
);
CREATE TABLE public.cursors (
    manager text NOT NULL,
    epoch text NOT NULL,
    seq bigint NOT NULL
);
CREATE TABLE public.debts (
    payer_id bigint NOT NULL,
    creditor_id bigint NOT NULL,
    "position" bigint NOT NULL,
    credits bigint NOT NULL
);
CREATE TABLE public.entries (
    account_id bigint NOT NULL,
    transaction_id bigint NOT NULL,
    pocket smallint NOT NULL,
    credits bigint NOT NULL
);
CREATE TABLE public.fees (
    transaction_id bigint NOT NULL,
    payer_id bigint NOT NULL,
    "position" integer NOT NULL,
    call_id bytea NOT NULL,
    tool_id bigint NOT NULL,
    credits bigint NOT NULL,
    "time" bigint
);
CREATE TABLE public.house (
    id bigint NOT NULL,
    platform bigint NOT NULL,
    invoiced bigint NOT NULL,
    outside bigint NOT NULL,
    volume bigint NOT NULL,
    last_transaction bigint NOT NULL
);
CREATE TABLE public.incidents (
    id bigint NOT NULL,
    manager text NOT NULL,
    epoch text NOT NULL,
    kind text NOT NULL,
    detail text NOT NULL,
    "time" bigint NOT NULL,
    missing bigint NOT NULL
);
CREATE TABLE public.ledger_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.parked (
    id bigint NOT NULL,
    fingerprint bytea NOT NULL,
    manager text NOT NULL,
    event text NOT NULL,
    reason text NOT NULL,
    detail text NOT NULL,
    state text NOT NULL,
    "time" bigint NOT NULL
);
CREATE TABLE public.registrations (
    id bigint NOT NULL,
    manager text NOT NULL,
    app text NOT NULL,
    issuer text NOT NULL,
    owner_id bigint NOT NULL,
    "time" bigint NOT NULL,
    qualified boolean NOT NULL
);
CREATE TABLE public.tools (
    id bigint NOT NULL,
    registration_id bigint NOT NULL,
    name text NOT NULL,
    image_digest text NOT NULL
);
CREATE TABLE public.transactions (
    id bigint NOT NULL,
    "time" bigint NOT NULL,
    credits bigint NOT NULL,
    kind text NOT NULL,
    account_id bigint,
    key text,
    call_id bytea,
    closes bigint,
    note text
);
INSERT INTO public.accounts VALUES (3, 'regular', -5000, 0, 0, 0, 0, 10000);
INSERT INTO public.accounts VALUES (4, 'debtor', -5000, 0, 0, 0, 0, 0);
INSERT INTO public.accounts VALUES (2, 'payer', 994991, 0, 0, 0, 0, 0);
INSERT INTO public.accounts VALUES (1, 'developer', 0, 2657, 8500, 15009, 10000, 0);
INSERT INTO public.blocklists VALUES ('https://manager.example', 1, '\xa23334a87a102f7584054be16bde0e4963486adc3367217ee60540eb56702e05');
INSERT INTO public.cursors VALUES ('https://manager.example', '373e895283d5f5652b38a5de2ab2ee04', 6);
INSERT INTO public.debts VALUES (3, 1, 0, 5000);
INSERT INTO public.debts VALUES (4, 1, 0, 5000);
INSERT INTO public.entries VALUES (0, 1, 6, -1000000);
INSERT INTO public.entries VALUES (2, 1, 1, 1000000);
INSERT INTO public.entries VALUES (0, 2, 6, -77);
INSERT INTO public.entries VALUES (2, 2, 1, 77);
INSERT INTO public.entries VALUES (0, 3, 6, 77);
INSERT INTO public.entries VALUES (2, 3, 1, -77);
INSERT INTO public.entries VALUES (0, 4, 4, 3002);
INSERT INTO public.entries VALUES (1, 4, 2, 8507);
INSERT INTO public.entries VALUES (1, 4, 3, 8500);
INSERT INTO public.entries VALUES (2, 4, 1, -10009);
INSERT INTO public.entries VALUES (3, 4, 1, -5000);
INSERT INTO public.entries VALUES (4, 4, 1, -5000);
INSERT INTO public.entries VALUES (0, 5, 4, -750);
INSERT INTO public.entries VALUES (1, 5, 2, -4250);
INSERT INTO public.entries VALUES (2, 5, 1, 5000);
INSERT INTO public.entries VALUES (0, 6, 4, 100);
INSERT INTO public.entries VALUES (1, 6, 1, 0);
INSERT INTO public.entries VALUES (1, 6, 2, -100);
INSERT INTO public.entries VALUES (0, 7, 5, 1000);
INSERT INTO public.entries VALUES (1, 7, 1, 0);
INSERT INTO public.entries VALUES (1, 7, 2, -1000);
INSERT INTO public.entries VALUES (0, 8, 5, -1000);
INSERT INTO public.entries VALUES (0, 8, 6, 1000);
INSERT INTO public.entries VALUES (1, 8, 1, 0);
INSERT INTO public.entries VALUES (0, 9, 5, 500);
INSERT INTO public.entries VALUES (1, 9, 1, 0);
INSERT INTO public.entries VALUES (1, 9, 2, -500);
INSERT INTO public.fees VALUES (4, 2, 0, '\x51f92f62d05e706cdbc98e39df4c378e', 2, 9, 1798898748);
INSERT INTO public.fees VALUES (4, 2, 1, '\x6257f23d3a732ce6e18a95dd7c3bb143', 1, 5000, 1798898748);
INSERT INTO public.fees VALUES (4, 2, 4, '\xd1affd97a825ac0df47f33966deb5e73', 1, 5000, 1798898748);
INSERT INTO public.fees VALUES (4, 3, 3, '\xa655ca076fe9c94cae0e368e4450a297', 1, 5000, 1798898748);
INSERT INTO public.fees VALUES (4, 4, 2, '\x8e41aeea8e234ed7ffbb7a30b31d2988', 1, 5000, 1798898748);
INSERT INTO public.house VALUES (0, 2352, 500, -999000, 1027763, 9);
INSERT INTO public.ledger_version VALUES ('0001');
INSERT INTO public.parked VALUES (1, '\xfc0fc60cffb7633da7e3e92409e2924efebf2dbb5b0cc5ba1ebcb4c9002b7fbf', 'https://manager.example', '{"app":"paused","call_id":"00e7557c3ad5e50d72349c6f61f9e782","caller_sub":"payer","credits":5000,"function":"browse","image_digest":"sha256:bf1185dafeee0f8a0b818482288066c74b7f74ad1a528a4c97a41b27688f9c49","issuer":"http://127.0.0.1:35839","seq":1,"time":"2027-01-02T14:05:48.735889Z"}', 'unregistered_app', '''paused'' is not registered', 'parked', 1798898748);
INSERT INTO public.registrations VALUES (1, 'https://manager.example', 'browser', 'http://127.0.0.1:35839', 1, 1798898748, false);
INSERT INTO public.registrations VALUES (2, 'https://manager.example', 'shop', 'http://127.0.0.1:35839', 1, 1798898748, false);
INSERT INTO public.tools VALUES (1, 1, 'browse', 'sha256:bf1185dafeee0f8a0b818482288066c74b7f74ad1a528a4c97a41b27688f9c49');
INSERT INTO public.tools VALUES (2, 2, 'echo', 'sha256:a829d3841d14f26878a58046dd7d559aab5a2fcd0b66c127631cac87a5627770');
INSERT INTO public.transactions VALUES (1, 1798898748, 1000000, 'topup', 2, 'order-1042', NULL, NULL, 'by card');
INSERT INTO public.transactions VALUES (2, 1798898748, 77, 'topup', 2, NULL, NULL, NULL, NULL);
INSERT INTO public.transactions VALUES (3, 1798898748, 77, 'reversal', 2, NULL, NULL, 2, NULL);
INSERT INTO public.transactions VALUES (4, 1798898748, 20009, 'settlement', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.transactions VALUES (5, 1798898748, 5000, 'refund', 2, NULL, '\x6257f23d3a732ce6e18a95dd7c3bb143', NULL, NULL);
INSERT INTO public.transactions VALUES (6, 1798898748, 100, 'bill', 1, NULL, NULL, NULL, NULL);
INSERT INTO public.transactions VALUES (7, 1798898748, 1000, 'invoice', 1, NULL, NULL, NULL, NULL);
INSERT INTO public.transactions VALUES (8, 1798898748, 1000, 'paid', 1, NULL, NULL, 7, NULL);
INSERT INTO public.transactions VALUES (9, 1798898748, 500, 'invoice', 1, NULL, NULL, NULL, NULL);
ALTER TABLE ONLY public.accounts
    ADD CONSTRAINT accounts_name_key UNIQUE (name);
ALTER TABLE ONLY public.accounts
    ADD CONSTRAINT accounts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.blocklists
    ADD CONSTRAINT blocklists_pkey PRIMARY KEY (manager);
ALTER TABLE ONLY public.cursors
    ADD CONSTRAINT cursors_pkey PRIMARY KEY (manager, epoch);
ALTER TABLE ONLY public.debts
    ADD CONSTRAINT debts_pkey PRIMARY KEY (payer_id, creditor_id);
ALTER TABLE ONLY public.entries
    ADD CONSTRAINT entries_pkey PRIMARY KEY (account_id, transaction_id, pocket);
ALTER TABLE ONLY public.fees
    ADD CONSTRAINT fees_call_id_key UNIQUE (call_id);
ALTER TABLE ONLY public.fees
    ADD CONSTRAINT fees_pkey PRIMARY KEY (transaction_id, payer_id, "position");
ALTER TABLE ONLY public.house
    ADD CONSTRAINT house_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.incidents
    ADD CONSTRAINT incidents_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.ledger_version
    ADD CONSTRAINT ledger_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.parked
    ADD CONSTRAINT parked_fingerprint_key UNIQUE (fingerprint);
ALTER TABLE ONLY public.parked
    ADD CONSTRAINT parked_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.registrations
    ADD CONSTRAINT registrations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.tools
    ADD CONSTRAINT tools_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.tools
    ADD CONSTRAINT tools_registration_id_name_image_digest_key UNIQUE (registration_id, name, image_digest);
ALTER TABLE ONLY public.transactions
    ADD CONSTRAINT transactions_call_id_key UNIQUE (call_id);
ALTER TABLE ONLY public.transactions
    ADD CONSTRAINT transactions_closes_key UNIQUE (closes);
ALTER TABLE ONLY public.transactions
    ADD CONSTRAINT transactions_key_key UNIQUE (key);
ALTER TABLE ONLY public.transactions
    ADD CONSTRAINT transactions_pkey PRIMARY KEY (id);
CREATE INDEX ix_parked_state ON public.parked USING btree (state);
CREATE INDEX ix_transactions_account_id ON public.transactions USING btree (account_id);
CREATE TRIGGER entries_no_change BEFORE DELETE OR UPDATE OR TRUNCATE ON public.entries FOR EACH STATEMENT EXECUTE FUNCTION public.ledger_refuse_change();
CREATE TRIGGER fees_no_change BEFORE DELETE OR UPDATE OR TRUNCATE ON public.fees FOR EACH STATEMENT EXECUTE FUNCTION public.ledger_refuse_change();
CREATE TRIGGER incidents_no_change BEFORE DELETE OR UPDATE OR TRUNCATE ON public.incidents FOR EACH STATEMENT EXECUTE FUNCTION public.ledger_refuse_change();
CREATE TRIGGER parked_no_change BEFORE DELETE OR TRUNCATE ON public.parked FOR EACH STATEMENT EXECUTE FUNCTION public.ledger_refuse_change();
CREATE TRIGGER registrations_no_change BEFORE DELETE OR UPDATE OR TRUNCATE ON public.registrations FOR EACH STATEMENT EXECUTE FUNCTION public.ledger_refuse_change();
CREATE TRIGGER tools_no_change BEFORE DELETE OR UPDATE OR TRUNCATE ON public.tools FOR EACH STATEMENT EXECUTE FUNCTION public.ledger_refuse_change();
CREATE TRIGGER transactions_no_change BEFORE DELETE OR UPDATE OR TRUNCATE ON public.transactions FOR EACH STATEMENT EXECUTE FUNCTION public.ledger_refuse_change();
