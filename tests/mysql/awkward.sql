create table accounts (
    id int auto_increment primary key,
    name varchar(20) character set latin1 not null,
    doubled int as (id2 * 2) stored,
    id2 int default 1,
    hidden int invisible default 5,
    halved int as (id2 / 2),
    rounded int default (halved + 1),
    changed timestamp(6) default '2020-01-01 00:00:00.5' on update current_timestamp(6),
    check (id2 > 0)
) auto_increment = 10 comment 'a;b';
create table entries (
    id bigint unsigned auto_increment primary key,
    account int not null,
    foreign key (account) references accounts (id) on delete cascade on update cascade
);
create table audit (what text) engine = MyISAM;
create table `odd ``name` (
    f float, d double, n decimal(30, 10), b bit(9), y year, t time(3), day date, e enum('', 'a'), s set('a', 'b'),
    j json, raw varbinary(9), g point, `%s` text
);
create table parts (n int primary key) partition by hash (n) partitions 2;

DELIMITER $$
create trigger second after insert on entries for each row
begin
    insert into audit values ('second;'); # it's a comment
end$$
create trigger first after insert on entries for each row precedes second
    insert into audit values ('first') $$
create function twice(n int) returns int deterministic return n * 2$$
DELIMITER ;
create trigger gone before delete on entries for each row
begin
    if old.id > 0 then
        insert into audit values (case when true then 'gone' end);
    end if;
end;
create procedure widen() begin alter table parts add wide int; end;
create view z_inner as select twice(id) as id from accounts;
create view a_outer as select id from z_inner;
create event nightly on schedule every 1 day starts '2037-01-01' do delete from audit;

set sql_mode = 'NO_AUTO_VALUE_ON_ZERO';
insert into accounts (id, name) values (0, 'zéro'), (10, 'ten'), (11, 'eleven');
delete from accounts where id = 11;
insert into entries (account) values (10);
insert into `odd ``name` values
    (1.2345678, 0.1e0 + 0.2e0, -1.5, b'100000001', 0, '-100:00:00.1', '0000-00-00', '', 'a,b',
     '{"a": [1.0, "é\\n"]}', x'00ff', point(1, 2), 'it\'s 🙂 \\'),
    (null, null, null, null, null, null, null, null, null, null, '', null, 'null'),
    (null, null, null, null, null, null, null, null, null, null, '', null, 'null');
