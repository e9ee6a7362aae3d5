// Knows which of its objects live, and checks its own heap while collections move them. Each line of input is a command.
using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.Linq;
using System.Threading;

namespace Farm {
    class Sheep {
        public static Sheep Leader;
        public int id, health, twice;
        public string name;
        public int[] wool;
        public Sheep friend;

        public Sheep(int id) {
            this.id = id;
            health = 100;
            twice = 2 * id;
            name = "sheep " + id;
            wool = new[] {id, id + 1};
        }

        public bool IsWhole => twice == 2 * id && name == "sheep " + id && wool[0] == id && wool[1] == id + 1;

        [System.Runtime.CompilerServices.MethodImpl(8)]
        public void Hurt() { health -= 1; }

        [System.Runtime.CompilerServices.MethodImpl(8)]
        public void Shear() { health = 100; }
    }

    class Lamb : Sheep { public Lamb(int id) : base(id) {} }

    struct Bale { public long weight; }

    static class Program {
        const int LEADER = 7, STRAY = 1000000;
        static readonly List<Sheep> herd = new List<Sheep>();
        static readonly List<WeakReference> known = new List<WeakReference>();
        static readonly List<Bale[]> barns = new List<Bale[]>();
        static readonly List<byte[]> blanks = new List<byte[]>();
        static volatile bool isChurning, isHurting;
        static int damaged, restored, nextId = 10;
        static Thread churner;
        static readonly AutoResetEvent pinned = new AutoResetEvent(false);

        // On a thread that ends, so that no stack keeps or pins what it has touched.
        static void Apart(Action action) {
            var thread = new Thread(() => action());
            thread.Start();
            thread.Join();
        }

        // An object that a stack points to stays where it is, even in the nursery.
        static void Pin() {
            var leader = Sheep.Leader = new Sheep(LEADER);
            pinned.Set();
            Thread.Sleep(-1);
            GC.KeepAlive(leader);
        }

        static void Breed(int count) {
            for (int number = 0; number < count; number++) {
                herd.Add(nextId % 5 == 0 ? new Lamb(nextId++) : new Sheep(nextId++));
                known.Add(new WeakReference(herd[herd.Count - 1]));
            }
        }

        // Strays take the places that the leader has left, so a late write would show in one of them.
        static void Churn(int fullEvery) {
            var strays = new Sheep[300];
            var old = new List<Sheep>();
            for (int round = 1; isChurning; round++) {
                if (round % 7 == 0) Apart(() => Sheep.Leader = new Sheep(LEADER) {health = Sheep.Leader.health});
                for (int number = 0; number < strays.Length; number++) (strays[number] = new Sheep(STRAY + number)).Shear();
                if (isHurting) Apart(() => {
                    if (Sheep.Leader.health == 999) restored++;
                    Sheep.Leader.Hurt();
                });
                Thread.Sleep(1);
                damaged += strays.Concat(old).Count(stray => stray.health != 100 || !stray.IsWhole);
                old.AddRange(strays.Where((_, number) => number % 40 == 0));  // sparse blocks get compacted
                if (old.Count > 400) old.RemoveRange(0, 200);
                GC.Collect(round % fullEvery == 0 ? 1 : 0);
            }
        }

        static object Do(string command, int number) {
            switch (command) {
                case "pid": return Process.GetCurrentProcess().Id;
                case "breed": Breed(number); break;
                case "cull": herd.RemoveAll(sheep => sheep.id % number != 0); break;
                case "barns": for (int each = 0; each < 6; each++) barns.Add(new Bale[number + each]); break;
                case "blanks": while (number-- > 0) blanks.Add(new byte[200]); break;
                case "burn": barns.RemoveAll(barn => barn.Length % 2 == 1); break;
                case "leader": Sheep.Leader = new Sheep(LEADER); break;
                case "pin": new Thread(Pin) {IsBackground = true}.Start(); pinned.WaitOne(); break;
                case "hurt": Sheep.Leader.Hurt(); break;
                case "health": return Sheep.Leader.health;
                case "hurting": isHurting = number != 0; break;
                case "restored": return restored;
                case "damaged": return damaged + herd.Count(sheep => !sheep.IsWhole) + blanks.Count(blank => blank.Max() > 0);
                case "collections": return GC.CollectionCount(number);
                case "count": return known.Count(weak => weak.IsAlive);
                case "sum": return known.Select(weak => (Sheep)weak.Target).Sum(sheep => sheep == null ? 0L : sheep.id);
                case "churn":
                    isChurning = number != 0;
                    if (isChurning) (churner = new Thread(() => Churn(number)) {IsBackground = true}).Start();
                    else churner?.Join();
                    break;
            }
            return 0;
        }

        static void Main() {
            Console.WriteLine(Process.GetCurrentProcess().Id);
            for (string line; (line = Console.ReadLine()) != null;) {
                var words = (line + " 0").Split(' ');
                object answer = 0;
                if (words[0] == "collect") GC.Collect(int.Parse(words[1]));
                else Apart(() => answer = Do(words[0], int.Parse(words[1])));
                Console.WriteLine(answer);
            }
        }
    }
}
